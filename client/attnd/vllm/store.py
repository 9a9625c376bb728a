"""Keeps an engine's pages on an attnd server, found by their tokens.

Tokens are cut into chunks of whole pages. Each chunk is published as a prefix of its own, with a
hash of all earlier tokens for its salt. So no message grows with the context, and an engine moves
only the chunks that one side lacks. A page is stored as bytes, since only its engine knows the
order of the elements in it.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

import attnd
from attnd._tensors import read_file

_PAUSE_S = 10  # after a failure, so that a dead server costs one timeout and not one a request
_log = logging.getLogger("vllm.attnd")


class Chunk(NamedTuple):
    tokens: list[int]
    salt: str
    pages: list[int]  # the engine's, for the chunk's last tokens or for all


class Store:
    """No method raises for a fault of the server or the network."""

    def __init__(self, client: attnd.Client, identity: object, page_tokens: int) -> None:
        """`identity` must differ between any two engines whose pages would."""
        text = json.dumps([identity, page_tokens], sort_keys=True, default=str)
        self._client, self._page_tokens = client, page_tokens
        self._cache = client.cache(f"vllm-{hashlib.sha256(text.encode()).hexdigest()[:32]}")
        self.chunk_tokens = math.lcm(page_tokens, 128)
        self._paused_until = 0.0

    def chunks(
        self, tokens: Sequence[int], salt: str | None, pages: Sequence[int] = (), start: int = 0
    ) -> list[Chunk]:
        """The whole chunks that hold tokens from `start` on, without the pages before that."""
        size, page = self.chunk_tokens, self._page_tokens
        chain, chunks = hashlib.sha256(json.dumps(salt).encode()), []
        for end in range(size, len(tokens) + 1, size):
            own = [*tokens[end - size : end]]
            if end > start:
                held = pages[max(end - size, start) // page : end // page]
                chunks.append(Chunk(own, chain.hexdigest(), [*held]))
            chain.update(np.asarray(own, "<i8").tobytes())
        return chunks

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except attnd.NotFound:  # nothing has been saved yet, or the server has restarted
            pass
        except (attnd.AttndError, OSError) as error:
            self._paused_until = time.monotonic() + _PAUSE_S
            _log.warning("attnd failed, and is left alone for %d s: %s", _PAUSE_S, error)

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _match(self, sequence: int, chunk: Chunk) -> bool:
        found = self._cache.match(sequence, chunk.tokens, chunk.salt, replace=True)
        return found == self.chunk_tokens

    def count(self, chunks: Sequence[Chunk]) -> int:
        """How many chunks, from the first, the server has."""
        found = 0
        with self._guarded():
            if chunks and not self.paused:
                sequence = self._cache.new_sequence()
                while found < len(chunks) and self._match(sequence, chunks[found]):
                    found += 1
                self._cache.delete_sequence(sequence)
        return found

    def load(self, chunks: Sequence[Chunk], layers: Sequence[torch.Tensor]) -> int:
        """Fills the chunks' pages in each layer's pool. Gives how many chunks, from the first."""
        loaded = 0
        with self._guarded():
            sequence = self._cache.new_sequence()
            while loaded < len(chunks) and self._match(sequence, chunks[loaded]):
                file = bytearray(self._cache.export_sequence(sequence))
                tensors = read_file(memoryview(file), layers[0].new_empty(0))[0]
                rows = torch.cat([tensors["k"], tensors["v"]], -1).view(layers[0].dtype)
                pages = rows.view(len(layers), -1, self._page_tokens, *rows.shape[1:])
                wanted = chunks[loaded].pages
                for pool, stored in zip(layers, pages.transpose(2, 3), strict=True):
                    pool[wanted] = stored[len(stored) - len(wanted) :]
                loaded += 1
            self._cache.delete_sequence(sequence)
        return loaded

    def save(self, chunks: Sequence[Chunk], layers: Sequence[torch.Tensor]) -> None:
        """Each pool is [pages, heads, page tokens, width]."""
        with self._guarded():
            if not chunks or self.paused:
                return
            _, heads, _, width = layers[0].shape
            sizes = {"kv_heads": heads, "head_dim": width * layers[0].itemsize // 4}
            self._client.create_cache(
                self._cache.name, layers=len(layers), dtype="f16", sequence_ttl_s=60, **sizes
            )
            sequence = self._cache.new_sequence()
            for chunk in reversed(
                chunks
            ):  # the server evicts the oldest, and the first matter most
                if self._match(sequence, chunk):
                    continue
                for layer, pool in enumerate(layers):
                    rows = pool[chunk.pages].transpose(1, 2).flatten(0, 1).view(torch.float16)
                    k, v = rows.chunk(2, -1)
                    self._cache.write(
                        k, v, layout="blhd", layer=layer, seq_ids=[sequence], position=0
                    )
                self._cache.publish(sequence, chunk.tokens, chunk.salt)
            self._cache.delete_sequence(sequence)
