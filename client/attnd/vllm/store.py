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
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch

import attnd
from attnd._tensors import read_file

NULL_PAGE = 0  # stands for each page that a sliding window has left behind
_PAUSE_S = 10  # after a failure, so that a dead server costs one timeout and not one a request
_log = logging.getLogger("vllm.attnd")


class Chunk(NamedTuple):
    tokens: list[int]
    salt: str
    pages: list[int]  # the engine's, for the chunk's last tokens or for all

    @property
    def has_null_page(self) -> bool:
        return NULL_PAGE in self.pages


class Store:
    """No method raises for a fault of the server or the network."""

    def __init__(self, client: attnd.Client, identity: object, page_tokens: int) -> None:
        """`identity` must differ between any two engines whose pages would."""
        text = json.dumps([identity, page_tokens], default=str)
        self._client, self._page_tokens = client, page_tokens
        self._cache = client.cache(f"vllm-{hashlib.sha256(text.encode()).hexdigest()[:32]}")
        self.chunk_tokens = math.lcm(page_tokens, 128)
        self._paused_until = 0.0

    def chunks(
        self, tokens: Sequence[int], salt: object, pages: Sequence[int] = (), start: int = 0
    ) -> list[Chunk]:
        """The whole chunks that hold tokens from `start` on, without the pages before that.
        `salt` is anything that JSON takes."""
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
        except (attnd.AttndError, OSError, ValueError) as error:  # the last: a garbled reply
            self._paused_until = time.monotonic() + _PAUSE_S
            _log.warning("attnd failed, and is left alone for %d s: %s", _PAUSE_S, error)

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    @contextmanager
    def _sequence(self) -> Iterator[int]:
        """An unused id. No id serves two chunks that are moved: a server that crashed and came
        back with an earlier state of the sequence would then mix them up. After a failure, the
        sequence is left to expire."""
        sequence = secrets.randbits(53)
        yield sequence
        with suppress(attnd.NotFound):
            self._cache.delete_sequence(sequence)

    def _match(self, sequence: int, chunk: Chunk) -> bool:
        found = self._cache.match(sequence, chunk.tokens, chunk.salt, replace=True)
        return found == self.chunk_tokens

    def count(self, chunks: Sequence[Chunk]) -> int:
        """How many chunks, from the first, the server has."""
        found = 0
        if chunks and not self.paused:
            with self._guarded(), self._sequence() as sequence:
                while found < len(chunks) and self._match(sequence, chunks[found]):
                    found += 1
        return found

    def load(self, chunks: Sequence[Chunk], layers: Sequence[torch.Tensor]) -> int:
        """Fills the chunks' pages in each layer's pool. Gives how many chunks, from the first."""
        loaded = 0
        with self._guarded(), torch.inference_mode():
            while loaded < len(chunks) and not self.paused and self._load(chunks[loaded], layers):
                loaded += 1
        return loaded

    def _load(self, chunk: Chunk, layers: Sequence[torch.Tensor]) -> bool:
        wanted = [page for page in chunk.pages if page != NULL_PAGE]  # null pages come first
        if not wanted:
            return True
        with self._sequence() as sequence:
            if not self._match(sequence, chunk):
                return False
            file = bytearray(self._cache.export_sequence(sequence))
        tensors = read_file(memoryview(file), layers[0].new_empty(0))[0]
        rows = torch.cat([tensors["k"], tensors["v"]], -1).view(layers[0].dtype)
        _, heads, _, width = layers[0].shape
        if rows.shape != (len(layers) * self.chunk_tokens, heads, width):
            raise ValueError(f"a chunk has the shape {[*rows.shape]}, unlike this engine's")
        pages = rows.view(len(layers), -1, self._page_tokens, heads, width)
        for pool, stored in zip(layers, pages.transpose(2, 3), strict=True):
            pool[wanted] = stored[-len(wanted) :]
        return True

    def save(self, chunks: Sequence[Chunk], layers: Sequence[torch.Tensor]) -> None:
        """Each pool is [pages, heads, page tokens, width]."""
        if not chunks or self.paused:
            return
        with self._guarded():
            _, heads, _, width = layers[0].shape
            sizes = {"kv_heads": heads, "head_dim": width * layers[0].itemsize // 4}
            self._client.create_cache(
                self._cache.name, layers=len(layers), dtype="f16", sequence_ttl_s=60, **sizes
            )
            for chunk in reversed(chunks):  # the server evicts the oldest, so the first go last
                with self._sequence() as sequence:
                    if not self._match(sequence, chunk):
                        self._save(sequence, chunk, layers)

    def _save(self, sequence: int, chunk: Chunk, layers: Sequence[torch.Tensor]) -> None:
        for layer, pool in enumerate(layers):
            rows = pool[chunk.pages].transpose(1, 2).flatten(0, 1).view(torch.float16)
            k, v = rows.chunk(2, -1)
            self._cache.write(k, v, layout="blhd", layer=layer, seq_ids=[sequence], position=0)
        self._cache.publish(sequence, chunk.tokens, chunk.salt)

    def clear(self) -> None:
        """Deletes every chunk of this identity."""
        with self._guarded():
            self._cache.delete()
