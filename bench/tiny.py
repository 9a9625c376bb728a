"""Any architecture of transformers, shrunk to a few layers of random weights."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

VOCABULARY, WIDTH, LAYERS = 128, 64, 4
MOST_PARAMETERS = 130e6
KEPT = object()  # in place of a size: the default

# The many names that configurations have for each size.
_SIZES = {
    VOCABULARY: """
        decoder_vocab_size encoder_hash_byte_group_vocab entity_vocab_size mamba_d_ssm
        ngram_vocab_size_base src_vocab_size tgt_vocab_size vocab_size vocab_size_per_layer_input
    """,
    WIDTH: """
        d_model dim emb_dim embed_dim embedding_size hidden_size input_embedding_size lru_width
        n_embd out_hidden_size output_embedding_size ple_embed_dim pooler_hidden_size
        projection_dim text_hidden_size true_hidden_size word_embed_proj_dim
    """,
    96: """
        d_ff d_inner decoder_ffn_dim dense_intermediate_size dff encoder_ffn_dim ffn_dim
        ffn_hidden_size hidden_dim intermediate_size intermediate_size_mlp n_inner
    """,
    32: """
        expert_ffn_hidden_size global_head_dim kv_lora_rank mamba_d_head mamba_head_dim
        moe_intermediate_size o_lora_rank q_lora_rank shared_expert_intermediate_size
        shared_intermediate_size
    """,
    16: """
        attention_head_dim d_head d_kv head_dim hidden_size_per_layer_input index_head_dim
        indexer_head_dim kv_channels linear_head_dim linear_key_head_dim linear_value_head_dim
        mamba_chunk_size mamba_d_state qk_nope_head_dim ssm_state_size state_size swa_head_dim
        v_head_dim
    """,
    8: """
        attention_chunk_size index_topk indexer_budget laurel_rank qk_rope_head_dim rotary_dim
    """,
    6: """
        attention_window_size local_attention sliding_window sliding_window_size window_size
    """,
    4: """
        attention_heads decoder_attention_heads encoder_attention_heads index_n_heads
        indexer_n_heads linear_num_heads linear_num_key_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads moe_num_experts n_head n_heads n_routed_experts num_attention_heads
        num_experts num_heads num_local_experts swa_num_attention_heads
    """,
    2: """
        kv_n_heads moe_k moe_topk num_experts_per_tok num_experts_per_token num_key_value_heads
        num_kv_heads num_kv_shared_layers o_groups swa_num_key_value_heads top_k_experts
    """,
    1: """
        attn_layer_offset first_k_dense_replace indexer_kv_heads mamba_n_groups n_group n_groups
        n_shared_experts num_expert_group topk_group
    """,
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# What some architectures need, and have no default for.
_UNSET = """
    indexer_budget indexer_head_dim indexer_kv_heads indexer_n_heads n_group n_routed_experts
    n_shared_experts num_experts_per_tok topk_group vocab_size
"""
_REQUIRED: dict[str, Any] = {name: _SMALL[name] for name in _UNSET.split()}
_REQUIRED |= {"attn_layer_indices": [1], "indexer_compress_ratio": 2}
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


@functools.cache
def assistant(vocabulary: int) -> Any:
    """A draft model for assisted decoding. Making it leaves the random generator as it was."""
    config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=8, n_layer=1, n_head=1)
    with torch.random.fork_rng():
        return build(transformers.AutoModelForCausalLM, config, "eager")
