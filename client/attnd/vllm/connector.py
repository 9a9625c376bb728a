"""The KV connector, as vLLM's classes. The scheduler finds chunks, and the workers move them."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.request import RequestStatus

import attnd
from attnd.vllm.store import Chunk, Store

_SETTINGS = {"url": "http://127.0.0.1:8080", "timeout": 10, "model": None}
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


def _sample_weights(folder: Path) -> str:
    """Tells apart the models that one folder has held, by 256 places in each file."""
    digest = hashlib.sha256()
    for path in sorted([folder] if folder.is_file() else folder.glob("*")):
        if path.suffix in (".safetensors", ".bin", ".pt", ".gguf"):
            with path.open("rb") as file:
                for place in range(256):
                    digest.update(os.pread(file.fileno(), 1024, path.stat().st_size * place // 256))
    return digest.hexdigest()


def _identity(config: Any, label: str | None) -> list[object]:
    """All that decides a page's bytes."""
    model, parallel = config.model_config, config.parallel_config
    facts = model.hf_config.to_dict()
    facts = {key: facts[key] for key in facts.keys() - {"_name_or_path", "transformers_version"}}
    weights: object = [model.model, model.revision, getattr(model.hf_config, "_commit_hash", None)]
    if Path(model.model).exists():
        weights = _sample_weights(Path(model.model))
    layout = [current_platform.device_type, config.attention_config.backend, vllm.__version__]
    if current_platform.is_cpu():  # vLLM's own backend packs pages for the instruction set
        layout += [torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()]
        layout += [os.environ.get(name) for name in ("ATTND_VLLM", "ATTND_VLLM_OPTIONS")]
    numbers = [model.dtype, model.quantization, config.cache_config.cache_dtype]
    split = [parallel.tensor_parallel_size, parallel.pipeline_parallel_size]
    return [label, weights, facts, config.load_config.load_format, numbers, layout, split]


def _is_plain(request: Any) -> bool:
    """Whether its tokens alone decide its keys and values."""
    return not (request.lora_request or request.mm_features or request.prompt_embeds is not None)


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    loads: list[list[Chunk]] = field(default_factory=list)
    saves: dict[str, list[Chunk]] = field(default_factory=dict)  # by request


class Connector(KVConnectorBase_V1):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        settings = _SETTINGS | transfer.kv_connector_extra_config
        groups = kv_cache_config.kv_cache_groups
        for broken, rule in (
            (len(settings) > len(_SETTINGS), f"takes only the settings {', '.join(_SETTINGS)}"),
            (
                transfer.kv_load_failure_policy != "recompute",
                'needs "kv_load_failure_policy": "recompute", so that no request fails with attnd',
            ),
            (
                len(groups) != 1 or not isinstance(groups[0].kv_cache_spec, AttentionSpec),
                "needs a model whose layers all keep the same kind of keys and values",
            ),
            (
                parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
                "does not work with context parallelism",
            ),
        ):
            if broken:
                raise ValueError(f"attnd's connector {rule}")
        client = attnd.Client(
            settings["url"],
            api_key=os.environ.get("ATTND_API_KEY"),
            timeout=settings["timeout"],
            connect_timeout=1,
            retries=0,
        )
        identity, page = (
            _identity(vllm_config, settings["model"]),
            groups[0].kv_cache_spec.block_size,
        )
        self._stores = [
            Store(client, [identity, rank], page) for rank in range(parallel.world_size)
        ]
        self._own = self._stores[parallel.rank % parallel.world_size]
        self._orders = Orders()
        self._found: dict[str, slice] = {}  # by request: the chunks that it can load
        self._layers: list[torch.Tensor] = []
        self._unfilled: set[int] = set()
        self._saver = ThreadPoolExecutor(1, "attnd")
        self._saving: dict[str, Future[None]] = {}

    # In the scheduler.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        wanted = self._kv_transfer_config.is_kv_consumer and not request.skip_reading_prefix_cache
        if not wanted or not _is_plain(request):
            return 0, False
        size = self._own.chunk_tokens
        first = num_computed_tokens // size
        # The last token is always computed, for its logits.
        chunks = self._own.chunks(
            request.all_token_ids[:-1], request.cache_salt, start=first * size
        )
        for store in self._stores:
            chunks = chunks[: store.count(chunks)]
        self._found[request.request_id] = slice(num_computed_tokens, (first + len(chunks)) * size)
        return max((first + len(chunks)) * size - num_computed_tokens, 0), False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        found = self._found.pop(request.request_id, None)
        if found and num_external_tokens:
            self._orders.loads.append(
                self._own.chunks(
                    request.all_token_ids[: found.stop],
                    request.cache_salt,
                    blocks.get_block_ids()[0],
                    found.start,
                )
            )

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """Pages are saved only now, when no failed load or rejected draft can have spoiled them."""
        self._found.pop(request.request_id, None)
        wanted = self._kv_transfer_config.is_kv_producer and request.status in _COMPLETED
        tokens = request.all_token_ids[: min(request.num_tokens - 1, request.num_computed_tokens)]
        chunks = self._own.chunks(tokens, request.cache_salt, block_ids)
        if wanted and chunks and _is_plain(request) and 0 not in block_ids:  # 0 is a freed page
            self._orders.saves[request.request_id] = chunks
        return request.request_id in self._orders.saves, None

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._layers = [kv_caches[name] for name in sorted(kv_caches)]
        shapes = {(pool.ndim, pool.shape[1:]) for pool in self._layers}
        page = self._kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        if len(shapes) > 1 or self._layers[0].ndim != 4 or self._layers[0].shape[2] != page:
            raise ValueError("attnd's connector needs pools of one shape, [pages, heads, page, n]")

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for chunks in self._get_connector_metadata().loads:
            loaded = self._own.load(chunks, self._layers)
            self._unfilled.update(page for chunk in chunks[loaded:] for page in chunk.pages)

    def get_block_ids_with_load_errors(self) -> set[int]:
        unfilled, self._unfilled = self._unfilled, set()
        return unfilled

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], None]:
        """vLLM keeps a request's pages until it is named here."""
        for request, chunks in self._get_connector_metadata().saves.items():
            self._saving[request] = self._saver.submit(self._own.save, chunks, self._layers)
        done = {request for request, saving in self._saving.items() if saving.done()}
        for request in done:
            self._saving.pop(request).result()
        return done, None

    def shutdown(self) -> None:
        self._saver.shutdown()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Every layer is loaded before the step."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Pages are saved when their request has finished."""

    def wait_for_save(self) -> None:
        """Saves run beside the steps."""
