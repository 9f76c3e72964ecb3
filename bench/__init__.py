"""Benchmarks. Run `python -m bench` from the repository's root; docs/performance.md gives the method."""
