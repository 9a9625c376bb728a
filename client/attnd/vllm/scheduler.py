"""The connector's part in vLLM's scheduler: it finds chunks, and tells the workers what to move."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from attnd.vllm.store import Chunk, Store

_log = logging.getLogger("vllm.attnd")


@dataclass
class Transfers:
    """What the workers begin in one step. The chunks are by request."""

    identity: str = ""  # a digest
    weights_ns: int = 0  # the identity holds for the weights as they were at this time
    loads: dict[str, list[Chunk]] = field(default_factory=dict)
    saves: dict[str, list[Chunk]] = field(default_factory=dict)


def _is_plain(request: Any) -> bool:
    """Whether its tokens and its salt alone decide its keys and values."""
    pooling = request.pooling_params
    return not (
        request.lora_request
        or request.mm_features
        or request.prompt_embeds is not None
        or (pooling and pooling.extra_kwargs)
    )


class ConnectorScheduler:
    def __init__(self, stores: Sequence[Store], identity: str, weights_ns: int) -> None:
        """`stores` has one for each worker, made with `[identity, rank]`."""
        self._stores, self._identity, self._weights_ns = stores, identity, weights_ns
        self._epoch: str | None = None  # drawn at each reset
        self._loads: dict[str, list[Chunk]] = {}
        self._saves: dict[str, list[Chunk]] = {}
        self._offers: dict[str, slice] = {}  # by request: the tokens that it can load
        self._loading: set[str] = set()
        self._admitted: set[str] = set()
        self._stale: set[str] = set()  # were admitted before a reset

    def _chunks(
        self, request: Any, stop: int, pages: Sequence[int] = (), start: int = 0
    ) -> list[Chunk]:
        salt = [self._epoch, request.cache_salt]
        return self._stores[0].chunks(request.all_token_ids[:stop], salt, pages, start)

    def match(self, request: Any, computed: int) -> int:
        """How many tokens after the `computed` ones every worker can load."""
        self._offers.pop(request.request_id, None)
        # vLLM asks again after a failed load. A second offer could fail likewise, for ever.
        failed = request.request_id in self._loading
        if failed or request.skip_reading_prefix_cache or not _is_plain(request):
            return 0
        # The last token is always computed, for its logits.
        chunks = self._chunks(request, request.num_tokens - 1, start=computed)
        for store in self._stores:
            chunks = chunks[: store.count(chunks)]
        if not chunks:
            return 0
        size = self._stores[0].chunk_tokens
        stop = (computed // size + len(chunks)) * size
        self._offers[request.request_id] = slice(computed, stop)
        return stop - computed

    def allocated(self, request: Any, pages: Sequence[int], external: int) -> None:
        """The request has pages: to load `external` tokens into, or with 0, to compute in."""
        name, offer = request.request_id, self._offers.pop(request.request_id, None)
        self._admitted.add(name)
        self._loading.discard(name)
        if offer and external:
            self._loading.add(name)
            self._loads[name] = self._chunks(request, offer.stop, pages, offer.start)

    def finished(self, request: Any, pages: Sequence[int], save: bool) -> bool:
        """Whether its pages will be saved. That waits until now, when no rejected draft is left."""
        name = request.request_id
        save = save and name not in self._stale and _is_plain(request)
        self._offers.pop(name, None)
        for requests in (self._loading, self._admitted, self._stale):
            requests.discard(name)
        computed = min(request.num_tokens - 1, request.num_computed_tokens)
        chunks = self._chunks(request, computed, pages) if save else []
        if chunks and not any(chunk.has_null_page for chunk in chunks):
            self._saves[name] = chunks
        return name in self._saves

    def take_transfers(self) -> Transfers:
        transfers = Transfers(self._identity, self._weights_ns, self._loads, self._saves)
        self._loads, self._saves = {}, {}
        return transfers

    def reset(self) -> None:
        """The weights may have been replaced, by ones that nothing here can name. So from now on
        this engine finds only what it saves itself. The chunks so far are deleted too, since a
        request may have saved some between the update and this call."""
        self._epoch, self._weights_ns = secrets.token_hex(16), time.time_ns()
        self._stale |= self._admitted
        self._saves = {name: [] for name in self._saves}  # vLLM waits to hear that they are done
        for store in self._stores:
            store.clear()
        _log.info("attnd's connector was reset, and shares no pages with other engines any more.")
