"""How tests and benchmarks start the vLLM that `make` installs: on loopback, and quietly."""

from __future__ import annotations

import os
from pathlib import Path

from bench.launch import ROOT

PYTHON = Path(os.environ.get("ATTND_VLLM_PYTHON", ROOT / ".venv/vllm/bin/python"))


def environment(ours: bool, **more: str) -> dict[str, str]:
    return {
        **os.environ,
        "ATTND_VLLM": str(int(ours)),
        "DO_NOT_TRACK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        **more,
    }
