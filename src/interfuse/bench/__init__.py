"""Benchmarks and self-checks behind the command line."""
