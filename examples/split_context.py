"""Splits one context over several servers, and checks a decode step against a single server's.

Usage: python split_context.py http://first:8080 http://second:8080
"""

import sys

import numpy as np

import attnd

random = np.random.default_rng(0)
q = random.standard_normal((1, 8, 1, 64), np.float32)
k, v = random.standard_normal((2, 1, 1, 8192, 64), np.float32)

# One key head cannot be shared out, so the servers take turns by page.
cluster = attnd.Cluster(sys.argv[1:])
with cluster.create_cache("split", layers=1, kv_heads=1, head_dim=64, dtype="f32") as cache:
    cache.write(k[:, :, :-1], v[:, :, :-1], position=0)
    split = cache.attention(q, k[:, :, -1:], v[:, :, -1:], position=8191).output

whole = attnd.Client(sys.argv[1]).attention(q, k, v).output
np.testing.assert_allclose(split, whole, atol=1e-6)
print(f"the servers match one: the largest difference is {abs(split - whole).max():.1e}")
