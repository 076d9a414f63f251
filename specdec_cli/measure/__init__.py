"""Benchmarks and checks. They return records and print nothing."""
