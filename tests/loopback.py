"""For tests that start other processes."""

from bench.launch import free_port, until

__all__ = ["free_port", "until"]
