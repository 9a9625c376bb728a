"""The write log's entries, of 64 bits each, as values that a cache of any dtype gives back whole.

A float channel holds a byte exactly. A quantised channel holds one bit, as its sign. A quantised
latent is scaled by how much each channel has varied so far, and a change in a channel that was
constant would drown the others. So the bits are scrambled, and their magnitudes dithered.
"""

from __future__ import annotations

from typing import Any

import numpy as np

BYTES, BITS = 8, 64
_ODD = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
_FACTOR, _INVERSE, _HALF = np.uint64(_ODD), np.uint64(pow(_ODD, -1, 1 << 64)), np.uint64(32)


def _scramble(entries: Any, factor: np.uint64) -> Any:
    """The inverse factor undoes it."""
    entries = entries * factor
    return (entries ^ entries >> _HALF) * factor


def to_values(entries: Any, width: int) -> Any:
    """Adds an axis of `width` channels, which is BYTES or BITS."""
    if width == BYTES:
        return entries.astype("<u8")[..., None].view(np.uint8).astype(np.float16)
    scrambled = _scramble(entries, _FACTOR)[..., None]
    signs = 2.0 * np.unpackbits(scrambled.astype("<u8").view(np.uint8), -1) - 1
    dither = (scrambled >> _HALF) * np.sqrt(np.arange(BITS) + 0.5) % 1
    return (signs * (1 + dither / 2)).astype(np.float16)


def from_values(values: Any) -> Any:
    """Zeros, which an empty log gives, are the entry 0."""
    if values.shape[-1] == BYTES:
        return np.rint(values).astype(np.uint8).view("<u8")[..., 0]
    return _scramble(np.packbits(values > 0, -1).view("<u8")[..., 0], _INVERSE)
