"""The connector's part in each of vLLM's workers: it moves pages, beside the model's steps.

vLLM leaves a request's pages alone until its transfer is reported as done. Only then does it enter
loaded pages in its own prefix cache, so no request can read a page that a load has not filled.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from attnd.vllm.scheduler import Transfers
from attnd.vllm.store import NULL_PAGE, Chunk, Store
from attnd.vllm.weights import files_changed

_LOADS_AT_ONCE = 4
_log = logging.getLogger("vllm.attnd")

Outcome = TypeVar("Outcome")


@dataclass
class Progress:
    """The requests whose transfers have ended."""

    saved: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    restarted: set[str] = field(default_factory=set)  # of the loaded: must compute from token 0
    unfilled_pages: set[int] = field(default_factory=set)  # must compute from the first of these


class _WeightsWatch:
    """Notices that vLLM's reload_weights may have run, with or without a reset after it."""

    def __init__(self, model_config: Any, source: object, since_ns: int) -> None:
        self._model, self._source, self.since_ns = model_config, source, since_ns
        self._changed = False

    def changed(self) -> bool:
        if not self._changed and (
            _source_of(self._model) != self._source
            or files_changed(Path(self._model.model), self.since_ns)
        ):
            self._changed = True
            _log.warning(
                "The weights of %s may have changed, so attnd's connector will neither load nor "
                "save until reset_prefix_cache(reset_connector=True).",
                self._model.model,
            )
        return self._changed


def _source_of(model_config: Any) -> object:
    return model_config.model, model_config.model_weights, model_config.revision


def _take_done(futures: dict[str, Future[Outcome]]) -> dict[str, Outcome]:
    done = [request for request, future in futures.items() if future.done()]
    return {request: futures.pop(request).result() for request in done}


class ConnectorWorker:
    def __init__(
        self, open_store: Callable[[str], Store], model_config: Any, started_ns: int
    ) -> None:
        """`open_store` gives this worker's store for an identity."""
        self.layers: Sequence[torch.Tensor] = []
        self._open_store, self._model = open_store, model_config
        self._watch = _WeightsWatch(model_config, _source_of(model_config), started_ns)
        self._loader = ThreadPoolExecutor(_LOADS_AT_ONCE, "attnd-load")
        self._saver = ThreadPoolExecutor(1, "attnd-save")
        self._loading: dict[str, Future[list[Chunk]]] = {}
        self._saving: dict[str, Future[None]] = {}
        self._failed: set[str] = set()  # unfinished requests whose load has failed
        self._aborted: set[str] = set()  # finished requests whose load has not

    def start_loads(self, transfers: Transfers) -> None:
        self._follow_reset(transfers)
        for request, chunks in transfers.loads.items():
            store = self._open_store(transfers.identity)
            self._loading[request] = self._loader.submit(self._load, store, self._watch, chunks)

    def start_saves(self, transfers: Transfers) -> None:
        self._follow_reset(transfers)
        for request, chunks in transfers.saves.items():
            store, wanted = self._open_store(transfers.identity), request not in self._failed
            self._saving[request] = self._saver.submit(
                self._save, store, self._watch, chunks if wanted else []
            )

    def _follow_reset(self, transfers: Transfers) -> None:
        if transfers.weights_ns > self._watch.since_ns:
            self._watch = _WeightsWatch(self._model, _source_of(self._model), transfers.weights_ns)

    def _load(self, store: Store, watch: _WeightsWatch, chunks: list[Chunk]) -> list[Chunk]:
        """Gives the chunks that it could not load."""
        loaded = 0 if watch.changed() else store.load(chunks, self.layers)
        if not self.layers[0].is_cpu:
            torch.accelerator.synchronize(self.layers[0].device)
        # A sliding window has no pages for early tokens, so it cannot go on from the middle.
        windowed = any(chunk.has_null_page for chunk in chunks)
        return chunks if windowed and loaded < len(chunks) else chunks[loaded:]

    def _save(self, store: Store, watch: _WeightsWatch, chunks: list[Chunk]) -> None:
        if not watch.changed():
            store.save(chunks, self.layers)

    def progress(self, finished: Collection[str]) -> Progress:
        """`finished` are the requests that have ended since the last step."""
        self._aborted.update(self._loading.keys() & finished)
        progress = Progress(saved=set(_take_done(self._saving)))
        for request, missing in _take_done(self._loading).items():
            progress.loaded.add(request)
            pages = {page for chunk in missing for page in chunk.pages}
            progress.unfilled_pages |= pages - {NULL_PAGE}
            if NULL_PAGE in pages:
                progress.restarted.add(request)
            if missing and request not in self._aborted:
                self._failed.add(request)
            self._aborted.discard(request)
        self._failed.difference_update(finished)
        return progress

    def shutdown(self) -> None:
        self._loader.shutdown(cancel_futures=True)
        self._saver.shutdown()
