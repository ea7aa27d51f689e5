"""Benchmarks on real processes. Run `make bench`."""
