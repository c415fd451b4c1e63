"""Benchmarks on generated data. Run `python -m benchmarks --help`."""
