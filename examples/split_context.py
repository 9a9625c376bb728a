"""Splits one context over two servers, and checks the merged result against a single server's.

Usage: python split_context.py http://first:8080 http://second:8080
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import attnd

first, second = (attnd.Client(url) for url in sys.argv[1:])
random = np.random.default_rng(0)
q = random.standard_normal((1, 8, 4, 64), np.float32)
k, v = random.standard_normal((2, 1, 2, 8192, 64), np.float32)

# The queries are the newest tokens: they see all of the older half, and the newer half causally.
with ThreadPoolExecutor() as threads:
    older = threads.submit(first.attention, q, k[:, :, :4096], v[:, :, :4096], return_lse=True)
    newer = threads.submit(
        second.attention,
        q,
        k[:, :, 4096:],
        v[:, :, 4096:],
        return_lse=True,
        causal=True,
        align="bottom_right",
    )
merged, lse = attnd.merge_states([older.result(), newer.result()])

whole = first.attention(q, k, v, causal=True, align="bottom_right").output
np.testing.assert_allclose(merged, whole, atol=1e-6)
print(f"two servers match one: the largest difference is {abs(merged - whole).max():.1e}")
