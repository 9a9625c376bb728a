"""Benchmarks of attnd."""
