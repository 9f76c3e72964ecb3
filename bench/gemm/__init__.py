"""The race of single grouped GEMMs, which `python -m bench` runs."""
