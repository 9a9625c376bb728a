"""All that decides the bytes of an engine's pages, besides their tokens.

A setting counts unless it is listed here as harmless. So one that a later vLLM adds can cost a
hit, but cannot load a wrong page.
"""

from __future__ import annotations

import dataclasses
import enum
import json
from pathlib import Path
from typing import Any

import torch

from attnd.vllm.weights import Unidentified, commit_of, identify_weights

# Where the model is from counts through its weights and its hf_config. The rest are about text,
# sampling, scheduling and memory. max_model_len is not here: it picks LongRoPE's table, and
# Llama 4's attention temperature.
_HARMLESS = frozenset(
    """
    model model_weights revision hf_config_path hf_overrides hf_token config_format
    served_model_name
    download_dir use_tqdm_on_load safetensors_load_strategy safetensors_prefetch_num_threads
    safetensors_prefetch_block_size

    tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init renderer_num_workers
    io_processor_plugin allowed_local_media_path allowed_media_domains multimodal_config
    enable_prompt_embeds

    seed generation_config override_generation_config logits_processors max_logprobs logprobs_mode
    return_sampling_mask pooler_config

    enforce_eager enable_sleep_mode enable_cumem_allocator enable_prefix_caching
    prefix_caching_hash_algo gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override
    num_gpu_blocks num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency
    user_specified_block_size hash_block_size
    """.split()  # noqa: SIM905
)
_HARMLESS_IN_HF_CONFIG = frozenset({"_name_or_path", "_commit_hash", "transformers_version"})


def started_ns(config: Any) -> int:
    """vLLM names an instance by the time at which it was configured."""
    return int(config.instance_id)


def identify(config: Any, platform: object, label: str | None) -> str:
    """`config` is a VllmConfig, and `platform` describes the code that lays a page out. Raises
    Unidentified."""
    model, parallel, draft = config.model_config, config.parallel_config, config.speculative_config
    facts = {
        "weights": identify_weights(config, label, started_ns(config)),
        "settings": [model, config.cache_config, config.attention_config, config.load_config],
        "additional": config.additional_config,
        "code": commit_of(model.code_revision),
        # The model is built for its own length. vLLM then lowers the setting to what fits.
        "fitted": model.original_max_model_len == -1,
        "split": [parallel.tensor_parallel_size, parallel.pipeline_parallel_size],
        # A drafter may keep layers of its own. They decide no token, as the model checks each.
        "draft": draft and [draft.method, draft.model],
        "platform": platform,
    }
    return json.dumps(_describe(facts), sort_keys=True)


def _describe(value: Any) -> Any:
    """As JSON. An object of an unknown kind is refused, since its text may leave something out."""
    if isinstance(value, enum.Enum | torch.dtype | Path):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): _describe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_describe, value)]
    if isinstance(value, set | frozenset):
        return sorted(map(_describe, value), key=str)
    if hasattr(value, "to_dict"):  # transformers' configurations
        fields = value.to_dict()
        return {name: _describe(fields[name]) for name in fields.keys() - _HARMLESS_IN_HF_CONFIG}
    if dataclasses.is_dataclass(value):  # vLLM's
        names = {field.name for field in dataclasses.fields(value)} - _HARMLESS
        return {name: _describe(getattr(value, name, None)) for name in names}
    raise Unidentified(f"a setting is a {type(value).__name__}, which cannot be compared")
