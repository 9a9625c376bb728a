"""The architectures whose prefixes may be reused, by `model_type`.

In each, a token's keys depend only on the tokens up to it, however the prompt is split into calls.
That is not so in RoBERTa, for one, which counts positions from its padding tokens.
bench/prefixes.py tests every architecture, and names those that can be added.
"""

from __future__ import annotations

from typing import Any

from attnd.hf._errors import NotReusable

_NAMES = """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision beam bert bert-generation
    biogpt bitnet codegen cohere cohere2 cohere2_moe cohere2_vision cosmos3_edge cosmos3_edge_text
    cosmos3_omni ctrl cwm deepseek_v2 deepseek_v3 deepseek_vl deepseek_vl_hybrid dots1 electra emu3
    emu3_text_model ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone4_5 exaone_moe falcon
    flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
    gemma4_unified gemma4_unified_text glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe
    glm4v_moe_text glm4v_text glm_ocr glm_ocr_text glmga got_ocr2 gpt2 gpt_bigcode gpt_neox gpt_oss
    gptj granite granite_docling granite_docling_text granite_swa granitemoe granitemoe_swa
    granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    hyperclovax_vision_v2 idefics2 idefics3 internlm3 internvl iquestcoder jais2 janus kimi_k25
    kolibri1 laguna lfm2 lfm2_vl lighton_ocr llama llama4 llama4_text llava llava_next
    llava_next_video llava_onevision llava_onevision1_5 longcat_flash mellum mimo_v2_flash minicpm3
    minicpm5_moe minimax_m2 minimax_m3_vl minimax_m3_vl_text ministral ministral3 mistral mistral3
    mistral4 mixtral modernbert-decoder moss_transcribe_diarize muse_glimmer muse_glimmer_text
    muse_spark muse_spark_text nanochat nemotron olmo olmo2 olmo3 olmoe opt ovis2 ovis2_5
    paddleocr_vl paddleocr_vl_text param2moe persimmon phi phi3 phi4_multimodal phimoe
    pp_chart2table qianfan_ocr qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text
    qwen3 qwen3_moe qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text roc_bert sarvam_mla
    sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm solar_open stablelm starcoder2 vaultgemma
    video_llama_3 video_llava vipllava youtu
"""
REUSABLE = set(_NAMES.split())
# In these, a token's result depends on its column in the batch, and not only on its position.
BY_COLUMN = {"llama4", "llama4_text"}
_FIXED_ROTARY_TYPES = {"default", "linear", "llama3", "proportional", "yarn"}


def _model_types(model: Any) -> list[str]:
    return [model.config.model_type, model.config.get_text_config(decoder=True).model_type]


def is_listed(model: Any) -> bool:
    return REUSABLE.issuperset(_model_types(model))


def check_architecture(model: Any) -> None:
    for name in _model_types(model):
        if name not in REUSABLE:
            raise NotReusable(f"the architecture {name!r} is not among those known to be safe")
    rotary = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    by_layer_type = [each for each in rotary.values() if isinstance(each, dict)]
    tables = [rotary, *by_layer_type, *map(vars, model.get_decoder().modules())]
    for table in tables:
        kinds = table.get("rope_type") or "default"
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if kind not in _FIXED_ROTARY_TYPES or "long_mscale" in table:
                raise NotReusable(f"its {kind!r} rotary table may depend on the call's length")


def check_batching(model: Any) -> None:
    """Raises NotReusable unless a sequence gets the same keys wherever in a batch it starts."""
    for name in _model_types(model):
        if name in BY_COLUMN:
            raise NotReusable(f"in {name!r}, a token's keys depend on its column in the batch")
