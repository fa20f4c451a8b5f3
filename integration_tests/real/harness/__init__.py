"""Drives a `lakeweir` binary against real servers and reads its tables. The tests and the benchmarks share it."""
