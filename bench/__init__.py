"""Benchmarks: run `python -m bench --help`."""
