"""The commands behind python -m grouped_fp8, and what they share with the benchmark."""
