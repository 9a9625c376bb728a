"""attnd under vLLM: an attention backend for CPUs, and a KV connector. docs/vllm.md has the steps.

`backend` and `connector` import vLLM. The other modules do their work, and need only PyTorch.
"""

from __future__ import annotations

import os


def register() -> None:
    """vLLM calls this in each of its processes. It does nothing unless ATTND_VLLM is 1."""
    switch = os.environ.get("ATTND_VLLM", "").lower()
    if switch in ("", "0", "false"):
        return
    if switch not in ("1", "true"):
        raise ValueError(f"ATTND_VLLM is {switch!r}, but must be 0 or 1")
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # The CPU platform overrides any other choice, so ours takes the place of its own.
    register_backend(AttentionBackendEnum.CPU_ATTN, "attnd.vllm.backend.Backend")
    for latent in AttentionBackendEnum.CPU_MLA, AttentionBackendEnum.AMX_MLA:
        register_backend(latent, "attnd.vllm.backend.LatentBackend")
