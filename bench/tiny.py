"""Any architecture of transformers, shrunk to a few layers of random weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch

VOCABULARY, WIDTH, LAYERS = 128, 64, 4
MOST_PARAMETERS = 130e6
KEPT = object()  # in place of a size: the default

# The many names that configurations have for each size.
_SIZES = {
    VOCABULARY: "mamba_d_ssm vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size entity_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab",
    WIDTH: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "text_hidden_size out_hidden_size projection_dim ple_embed_dim "
    "lru_width input_embedding_size output_embedding_size true_hidden_size pooler_hidden_size",
    96: "intermediate_size ffn_dim d_ff dff n_inner d_inner encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size hidden_dim intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank global_head_dim mamba_head_dim "
    "mamba_d_head",
    16: "head_dim d_kv d_head kv_channels attention_head_dim v_head_dim qk_nope_head_dim "
    "indexer_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim swa_head_dim "
    "hidden_size_per_layer_input mamba_d_state ssm_state_size state_size mamba_chunk_size",
    8: "indexer_budget qk_rope_head_dim rotary_dim index_topk laurel_rank attention_chunk_size",
    6: "sliding_window sliding_window_size attention_window_size local_attention window_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads mamba_n_heads "
    "indexer_n_heads mamba_num_heads swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok moe_topk "
    "num_experts_per_token kv_n_heads moe_k top_k_experts o_groups num_kv_shared_layers",
    1: "num_expert_group n_shared_experts indexer_kv_heads attn_layer_offset n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# What some architectures need, and have no default for.
_REQUIRED: dict[str, Any] = {
    name: _SMALL[name]
    for name in ["vocab_size", "num_experts_per_tok", "n_routed_experts", "n_shared_experts", "n_group", "topk_group", "indexer_n_heads", "indexer_kv_heads", "indexer_head_dim", "indexer_budget"]
} | {"attn_layer_indices": [1], "indexer_compress_ratio": 2}
_DEPTHS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"}
_DEPTHS |= {"encoder_layers", "decoder_layers", "depth"}


def _kept_layers(config: Any, depth: int) -> list[int]:
    """The first layer of each kind, and then the first layers."""
    kinds = list(getattr(config, "layer_types", None) or [])[:depth]
    firsts = dict.fromkeys([*map(kinds.index, kinds), *range(depth)])
    return sorted(list(firsts)[:LAYERS])


def _shrunk(config: Any, keep_lists: bool, changes: dict[str, Any]) -> Any:
    values = config.to_dict()
    depth = next((n for name in sorted(_DEPTHS) if isinstance(n := values.get(name), int)), 0)
    kept, small = _kept_layers(config, depth), dict[str, Any]()
    for name, value in values.items():
        if hasattr(part := vars(config).get(name), "to_dict"):
            small[name] = _shrunk(part, keep_lists, changes)
        elif changes.get(name) is KEPT:
            continue
        elif name in changes:
            small[name] = changes[name]
        elif value is None and name in _REQUIRED:
            small[name] = _REQUIRED[name]
        elif (
            name == "rope_parameters"
            and "mrope_section" in changes
            and "rope_type" in (value or {})
        ):
            small[name] = value | {"mrope_section": changes["mrope_section"]}
        elif type(value) is int and value > 0 and name in _SMALL | dict.fromkeys(_DEPTHS):
            small[name] = _SMALL.get(name, min(value, LAYERS))
        elif name.endswith(("token_id", "token_index", "pad_index")) and isinstance(value, int):
            small[name] = value if value < 4 else 0 if "pad" in name else VOCABULARY - 1
        elif keep_lists and isinstance(value, list) and len(value) == depth > 0:
            small[name] = [value[layer] for layer in kept]
    return type(config)(**small)


def configurations(kind: Any, **changes: Any) -> Iterator[Any]:
    """Small configurations of a class. Architectures differ in which of them they can run."""
    latent = {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 24}
    variants: list[dict[str, Any]] = [
        {},
        latent,
        latent | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 0, "head_dim": 0},
        {"num_key_value_heads": 4, "swa_num_key_value_heads": 4, "num_kv_shared_layers": 0},
        {"num_experts_per_tok": 1, "head_dim": 16},
        {"head_dim": 32, "num_heads": 4},
        {"mrope_section": [2, 3, 3]},
        {"mrope_section": [2, 1, 1]},
        *(
            {"layer_types": [local, "full_attention"] * (LAYERS // 2)}
            for local in ("linear_attention", "conv")
        ),
        dict.fromkeys(_SMALL.keys() - {"vocab_size"}, KEPT),  # only the depth is cut
    ]
    for variant in variants:
        for keep_lists in (True, False):
            try:
                yield _shrunk(kind(), keep_lists, variant | changes)
            except Exception:
                continue


def build(auto: Any, config: Any, implementation: str) -> Any:
    """The same weights for every implementation. They are large enough for attention to matter."""
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = auto.from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    )
    for weight in model.parameters():
        if weight.is_floating_point():
            spread = weight.shape[1:].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight.data += spread * torch.randn_like(weight)
    return model.eval()
