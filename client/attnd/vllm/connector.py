"""The KV connector, as vLLM's class. `scheduler` and `worker` do its work."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.request import RequestStatus

import attnd
from attnd.vllm.identity import identify, started_ns
from attnd.vllm.scheduler import ConnectorScheduler, Transfers
from attnd.vllm.store import Store
from attnd.vllm.weights import Unidentified
from attnd.vllm.worker import ConnectorWorker

_SETTINGS = {"url": "http://127.0.0.1:8080", "timeout": 10, "model": None}
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_log = logging.getLogger("vllm.attnd")


def _platform(config: Any) -> list[object]:
    """The code that computes a page and orders its elements."""
    facts = [vllm.__version__, current_platform.device_type, os.getenv("VLLM_PP_LAYER_PARTITION")]
    if config.model_config.using_transformers_backend():
        facts.append(transformers.__version__)
    if not current_platform.is_cpu():  # the device decides which backend vLLM picks
        return [*facts, current_platform.get_device_capability()]
    # vLLM's own backend packs pages for the instruction set.
    facts += [torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()]
    return [*facts, *map(os.getenv, ("ATTND_VLLM", "ATTND_VLLM_OPTIONS"))]


def _check(config: Any, groups: Any) -> None:
    parallel, spec = config.parallel_config, groups[0].kv_cache_spec if len(groups) == 1 else None
    for broken, rule in (
        (
            config.kv_transfer_config.kv_connector_extra_config.keys() - _SETTINGS.keys(),
            f"takes only the settings {', '.join(_SETTINGS)}",
        ),
        (
            not isinstance(spec, AttentionSpec),
            "needs a model whose layers all keep the same kind of keys and values",
        ),
        (
            getattr(spec, "non_causal", False) or config.attention_config.use_non_causal,
            "needs causal attention, in which a page does not depend on later tokens",
        ),
        (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            "does not work with context parallelism",
        ),
    ):
        if broken:
            raise ValueError(f"attnd's connector {rule}")


@dataclass
class Metadata(KVConnectorMetadata):  # type: ignore[misc]
    transfers: Transfers


class Connector(KVConnectorBase_V1):  # type: ignore[misc]
    requires_kv_delivery = False  # a save that is dropped is only a later miss

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _check(vllm_config, kv_cache_config.kv_cache_groups)
        transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        settings = _SETTINGS | transfer.kv_connector_extra_config
        # By default vLLM fails a request whose load fails, but a cache may evict at any time.
        # The scheduler reads this just after it has made its connector.
        transfer.kv_load_failure_policy = "recompute"
        self._page_tokens = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        client = attnd.Client(
            settings["url"],
            api_key=os.environ.get("ATTND_API_KEY"),
            timeout=settings["timeout"],
            connect_timeout=1,
            retries=0,
        )

        @functools.cache
        def open_store(identity: str, rank: int = parallel.rank % parallel.world_size) -> Store:
            return Store(client, [identity, rank], self._page_tokens)

        self._worker = ConnectorWorker(
            open_store, vllm_config.model_config, started_ns(vllm_config)
        )
        self._unfilled_pages: set[int] = set()
        self._restarted: set[str] = set()
        self._scheduler: ConnectorScheduler | None = None  # without one, nothing is moved
        if role != KVConnectorRole.SCHEDULER:
            return
        try:
            facts = identify(vllm_config, _platform(vllm_config), settings["model"])
        except Unidentified as reason:
            _log.warning("attnd's connector will neither load nor save, because %s.", reason)
            return
        identity = hashlib.sha256(facts.encode()).hexdigest()
        stores = [open_store(identity, rank) for rank in range(parallel.world_size)]
        self._scheduler = ConnectorScheduler(stores, identity, started_ns(vllm_config))

    # In the scheduler.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if not self._scheduler or not self._kv_transfer_config.is_kv_consumer:
            return 0, False
        found = self._scheduler.match(request, num_computed_tokens)
        return found, found > 0  # which means that the load is asynchronous

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        sound = request.status in _COMPLETED and not request.num_nans_in_logits
        save = sound and self._kv_transfer_config.is_kv_producer
        return bool(self._scheduler and self._scheduler.finished(request, block_ids, save)), None

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        return Metadata(self._scheduler.take_transfers() if self._scheduler else Transfers())

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.reset()
        return True

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        layers = self._worker.layers = [kv_caches[name] for name in sorted(kv_caches)]
        kinds = {(pool.dtype, pool.shape[1:]) for pool in layers}
        if len(kinds) > 1 or layers[0].ndim != 4 or layers[0].shape[2] != self._page_tokens:
            raise ValueError("attnd's connector needs pools of one shape, [pages, heads, page, n]")

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata().transfers)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        """This runs in every step, even one with no forward pass."""
        self._worker.start_saves(self._get_connector_metadata().transfers)
        progress = self._worker.progress(finished_req_ids)
        self._unfilled_pages |= progress.unfilled_pages
        self._restarted |= progress.restarted
        return progress.saved, progress.loaded

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        results.failed_recving, self._restarted = self._restarted, set()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        pages, self._unfilled_pages = self._unfilled_pages, set()
        return pages

    def shutdown(self) -> None:
        self._worker.shutdown()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its load has ended."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Pages are saved when their request has finished."""

    def wait_for_save(self) -> None:
        """Saves run beside the steps."""
