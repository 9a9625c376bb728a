"""The attention backend, as vLLM's classes."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, ClassVar, NoReturn

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MLAAttentionImpl,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

import attnd
from attnd.vllm.pages import LatentLayer, LatentStep, Layer, Step

_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_CACHES = ["auto", "float16", "bfloat16", *_FP8]
_OPTIONS = {"softmax", "precision", "verify", "min_pcc", "max_rel_l2"}
_OPTIONS |= {"sparse", "sparse_threshold", "sparse_stride", "block_size"}


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"attnd's backend has no {what}; unset ATTND_VLLM to use vLLM's own")


@functools.cache
def _engine() -> attnd.Engine:
    """vLLM has pinned this thread to one core, so the count is PyTorch's."""
    engine = attnd.Engine(torch.get_num_threads())
    init_logger("vllm.attnd").info("Attention runs on attnd, with %s.", engine.info()["backend"])
    return engine


@functools.cache
def _user_options() -> dict[str, Any]:
    text = os.environ.get("ATTND_VLLM_OPTIONS") or "{}"
    try:
        options = dict(json.loads(text))
        if unknown := options.keys() - _OPTIONS:
            raise ValueError(f"{min(unknown)} is not one of {', '.join(sorted(_OPTIONS))}")
        _engine().attention(*torch.ones(3, 1, 1), causal=True, **options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"ATTND_VLLM_OPTIONS must be a JSON object of options: {error}") from None
    return options


def _check(implementation: Any, kv_cache_dtype: str, attn_type: str, others: Any) -> None:
    model = get_current_vllm_config().model_config
    for lacking, what in (
        (kv_cache_dtype not in _CACHES, f"{kv_cache_dtype} pages"),
        (not Backend.supports_attn_type(attn_type), "cross-attention"),
        (model and model.is_mm_prefix_lm, "bidirectional attention among image tokens"),
        (implementation.dcp_world_size * implementation.pcp_world_size > 1, "context parallelism"),
        (others, ", ".join(others)),
    ):
        if lacking:
            _refuse(what)


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Step:
        common = common_attn_metadata
        if isinstance(common.causal, torch.Tensor):
            _refuse("batches in which only some requests are causal")
        return Step(
            common.num_actual_tokens,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
        )


class Implementation(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        _check(self, kv_cache_dtype, attn_type, others)
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._encodes = attn_type in _ENCODERS
        self._layer = Layer(
            _engine(),
            self.scale,
            sliding_window,
            _FP8.get(kv_cache_dtype),
            softcap=logits_soft_cap,
            alibi_slopes=None if alibi_slopes is None else torch.as_tensor(alibi_slopes).float(),
            sinks=sinks,  # a parameter, which is loaded later
            **_user_options(),
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            _refuse("quantised output")
        if attn_metadata is None:  # vLLM is warming up
            return output.zero_()
        if self._encodes:
            self._layer.encode(query, key, value, attn_metadata, output)
            return output
        new = key if self.kv_sharing_target_layer_name is None else None
        scales = (layer._k_scale_float, layer._v_scale_float) if self.kv_cache_dtype in _FP8 else ()
        self._layer.attend(query, new, value, kv_cache, attn_metadata, output, *scales)
        return output


class Backend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = _CACHES

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(1)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.head_size_v != spec.head_size:
            _refuse("pages whose keys and values differ in size")
        return spec

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, *_ENCODERS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_non_causal = supports_sink


class LatentBuilder(Builder):
    reorder_batch_threshold = 1  # so that new requests come last

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        return LatentStep(super().build(common_prefix_len, common_attn_metadata))


class LatentImplementation(MLAAttentionImpl):  # type: ignore[misc]
    """vLLM's layer first has the step stored, and then divides it between the two forwards."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: None,
        attn_type: str,
        kv_sharing_target_layer_name: None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        indexer: object = None,
        **others: Any,
    ) -> None:
        _check(self, kv_cache_dtype, attn_type, others)
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_lora_rank, self.kv_b_proj = kv_lora_rank, kv_b_proj
        self._widths = [qk_nope_head_dim, v_head_dim]
        self._layer = LatentLayer(
            _engine(),
            kv_lora_rank,
            self.scale,
            window=sliding_window,
            fp8=_FP8.get(kv_cache_dtype),
            **_user_options(),
        )

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
    ) -> None:
        if kv_cache.numel():  # it is empty while vLLM warms up
            keys = torch.cat([kv_c_normed[:, None], k_pe], -1)
            scale = float(k_scale) if kv_cache_dtype in _FP8 else 1.0
            self._layer.write(keys, None, kv_cache, slot_mapping[: len(keys)], scale)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: LatentStep, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """It reads the layer's own tensor of pages, since a view would be prepared each time."""
        q = torch.cat(q, -1)
        output = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        scales = [float(layer._k_scale)] * 2 if self.kv_cache_dtype in _FP8 else []
        self._layer.attend(q, None, None, layer.kv_cache, attn_metadata.decode, output, *scales)
        return output, None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentStep,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,
    ) -> None:
        heads = len(q), self.num_heads, -1
        k, v = self.kv_b_proj(kv_c_normed)[0].view(heads).split(self._widths, -1)
        k = torch.cat([k, k_pe.expand(heads)], -1)
        self._layer.encode(q, k, v, attn_metadata.prefill, output.view(heads))


class LatentBackend(Backend):
    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type[LatentImplementation]:
        return LatentImplementation

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return spec

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False
