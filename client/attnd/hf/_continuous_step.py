"""A step of transformers' continuous batching, which is a packed batch with no mask.

transformers keeps the pages. An engine reads a decode step's pages where they lie. Other steps, and
all that a server computes, come with their keys gathered.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type

from attnd.hf._errors import Unsupported

# What the manager hands down to every layer, beyond the arguments of any packed batch.
ARGUMENTS = {"block_table", "k_cache", "v_cache", "read_index", "write_index", "sliding_window"}
ARGUMENTS |= {"logits_indices", "logits_processor_args"}


def is_step(extra: dict[str, Any]) -> bool:
    return "write_index" in extra


def attention_type(config: Any, layer: int) -> tuple[str, int | None]:
    """As the manager sees it, and its `window_left`."""
    kinds = getattr(config, "layer_types", None)
    kind = kinds[layer] if kinds else next(iter(group_layers_by_attn_type(config)))
    return kind, config.sliding_window - 1 if kind == "sliding_attention" else None


def step_arguments(
    module: Any, key: torch.Tensor, value: torch.Tensor, extra: dict[str, Any]
) -> dict[str, Any]:
    """All that attnd needs but q. On the way, it writes a decode step's tokens into their pages."""
    config = module.config.get_text_config()
    kind, window_left = attention_type(config, module.layer_idx)
    offsets, table = extra["cu_seq_lens_k"], extra["block_table"]
    offsets = offsets[kind] if isinstance(offsets, dict) else offsets  # it shares another's keys
    k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
    arguments = {"cu_seqlens_q": extra["cu_seq_lens_q"], "layout": "blhd"}
    arguments |= {"causal": True, "align": "bottom_right", "window_left": window_left}
    if table is None:
        return arguments | {"k": k, "v": v, "cu_seqlens_k": offsets}
    pools, lengths = (extra.get("k_cache"), extra.get("v_cache")), offsets.diff()
    for pool, new in zip(pools, (k, v), strict=True):
        if pool is None or pool.shape[2:] != new.shape[1:]:
            raise Unsupported(
                f"{type(module).__name__} attends to other keys than it caches: set "
                "max_blocks_per_request=0 in the ContinuousBatchingConfig"
            )
        last, size = lengths.long() - 1, pool.shape[1]
        pool[table[range(len(last)), last // size].long(), last % size] = new
    return arguments | {"k": pools[0], "v": pools[1], "block_table": table, "kv_lens": lengths}
