"""Measures the conformance suite on mutants of a correct tiled kernel, and on correct kernels."""
