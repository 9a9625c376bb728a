"""As much of ggml as it takes to run its attention, through ctypes."""

from __future__ import annotations

import ctypes
import os
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("ATTND_LLAMA_BUILD", "build/llama")

TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q5_0": 6, "q8_0": 8, "i32": 26, "bf16": 30}
CACHE_TYPES = "f16", "bf16", "f32", "q8_0", "q4_0"

Tensor = int


class _Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, list[Any]] = {  # the result, and then the arguments
    "init": [_P, _Arena],
    "free": [None, _P],
    "new_tensor_4d": [_P, _P, c_int, *[c_int64] * 4],
    "view_4d": [_P, _P, _P, *[c_int64] * 4, *[c_size_t] * 4],
    "permute": [_P, _P, _P, *[c_int] * 4],
    "cpy": [_P, _P, _P, _P],
    "soft_max_ext": [_P, _P, _P, _P, c_float, c_float],
    "flash_attn_ext_rows": [_P, *[_P] * 6, *[c_float] * 3],
    "flash_attn_ext_add_sinks": [None, _P, _P],
    "get_data": [_P, _P],
    "nbytes": [c_size_t, _P],
    "row_size": [c_size_t, c_int, c_int64],
    "quantize_chunk": [c_size_t, c_int, _P, _P, *[c_int64] * 3, _P],
    "new_graph": [_P, _P],
    "build_forward_expand": [None, _P, _P],
    "backend_cpu_init": [_P],
    "backend_cpu_set_n_threads": [None, _P, c_int],
    "backend_graph_compute": [c_int, _P, _P],
    "backend_free": [None, _P],
}


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(BUILD / "bin/libggml-cpu.so"))


def call(name: str, *arguments: Any) -> Any:
    function = getattr(_library(), f"ggml_{name}")
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function(*arguments)


def encode(values: NDArray[Any], kind: str) -> NDArray[np.uint8]:
    """The bytes of each row, as ggml stores them."""
    if kind == "i32":
        return np.ascontiguousarray(values, np.int32).view(np.uint8)
    floats, width = np.ascontiguousarray(values, np.float32), values.shape[-1]
    rows = np.empty((*values.shape[:-1], call("row_size", TYPES[kind], width)), np.uint8)
    sizes = 0, floats.size // width, width
    call("quantize_chunk", TYPES[kind], floats.ctypes.data, rows.ctypes.data, *sizes, None)
    return rows


class Graph:
    """Tensors, the ops on them, and a CPU backend to compute those. Shapes are in NumPy's order."""

    def __init__(self, threads: int, size: int = 1 << 28) -> None:
        self._context = call("init", _Arena(size, None, False))
        self._graph = call("new_graph", self._context)
        self.backend = call("backend_cpu_init")
        call("backend_cpu_set_n_threads", self.backend, threads)

    def __enter__(self) -> Graph:
        return self

    def __exit__(self, *_: object) -> None:
        call("backend_free", self.backend)
        call("free", self._context)

    def op(self, name: str, *arguments: Any) -> Tensor:
        return int(call(name, self._context, *arguments))

    def empty(self, shape: tuple[int, ...], kind: str) -> Tensor:
        return self.op("new_tensor_4d", TYPES[kind], *(*shape[::-1], 1, 1, 1)[:4])

    def tensor(self, values: NDArray[Any], kind: str) -> Tensor:
        tensor = self.empty(values.shape, kind)
        self.bytes(tensor)[:] = encode(values, kind).ravel()
        return tensor

    def bytes(self, tensor: Tensor) -> NDArray[np.uint8]:
        """The tensor's own memory."""
        memory = (ctypes.c_uint8 * call("nbytes", tensor)).from_address(call("get_data", tensor))
        return np.frombuffer(memory, np.uint8)

    def by_head(self, tensor: Tensor) -> Tensor:
        """Views [stream, token, head, channel], as llama.cpp stores it, as the op takes it."""
        return self.op("permute", tensor, 0, 2, 1, 3)

    def add(self, node: Tensor) -> Tensor:
        call("build_forward_expand", self._graph, node)
        return node

    def compute(self) -> None:
        if call("backend_graph_compute", self.backend, self._graph):
            raise RuntimeError("ggml could not compute the graph")
