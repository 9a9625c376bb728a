"""NumPy and PyTorch tensors as safetensors, without copying what is contiguous on the CPU."""

from __future__ import annotations

import ctypes
import json
import math
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from attnd._link import Part

NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}
_CODES = {name: code for code, name in NAMES.items()}
_FLOATS = {"q", "k", "v", "sinks", "alibi_slopes", "candidate", "scores", "probs", "lse"}
_FLOATS |= {"q_scale", "k_scale", "v_scale"}
_SMALL_BYTES = 1 << 15


def torch_of(value: object) -> Any:
    """The torch module if `value` is a tensor of it, else None. It never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None


def is_in_memory(tensor: Any) -> bool:
    """Whether a PyTorch tensor's address, shape and strides describe it."""
    return bool(tensor.is_cpu and not tensor.is_nested and not tensor.is_neg())


def dtype_name(dtype: object) -> str:
    """A dtype of either library, or a name for one, as the server spells it."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


@lru_cache
def dtype_code(name: str, dtype: object) -> str:
    if code := _CODES.get(dtype_name(dtype)):
        return code
    raise TypeError(f"{name} has dtype {dtype}, but attnd takes {', '.join(_CODES)}")


def as_array(name: str, value: Any) -> tuple[str, NDArray[Any]]:
    if torch := torch_of(value):
        if value.is_nested:
            raise ValueError(f"{name} is a nested tensor: pad it, and pass q_lens and kv_lens")
        code = dtype_code(name, value.dtype)
        if code == "BF16" or code.startswith("F8"):  # which NumPy lacks
            value = value.detach().view(torch.int16 if code == "BF16" else torch.uint8)
        return code, value.numpy(force=True)
    array = np.asarray(value, float if isinstance(value, list | int) and name in _FLOATS else None)
    if (
        name == "mask"
        and isinstance(value, list)
        and array.dtype.kind == "f"
        and array.any()
        and np.isin(array, (0, 1)).all()
    ):
        raise ValueError("a list of 0.0 and 1.0 is an ambiguous mask: use bools, or a float array")
    return dtype_code(name, array.dtype), array


def plain(value: object) -> object:
    """For options: a scalar of either library as a number, and a dtype as its name."""
    return (
        value.item()
        if hasattr(value, "item") and not isinstance(value, type)
        else dtype_name(value)
    )


to_json = json.JSONEncoder(default=plain).encode
_from_json = json.JSONDecoder().raw_decode


def _as_part(name: str, value: Any) -> tuple[str, tuple[int, ...], Part]:
    """A small tensor is copied from its address, since a NumPy view of it takes far longer."""
    if (
        type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
        and is_in_memory(value)
        and (size := value.nbytes) <= _SMALL_BYTES
        and value.is_contiguous()
        and (address := value.data_ptr())
    ):
        copy = (ctypes.c_char * _SMALL_BYTES).from_address(address)[:size]
        return dtype_code(name, value.dtype), value.shape, cast(bytes, copy)
    if name == "seq_ids" and type(value) is list and {*map(type, value)} == {int}:
        return _ids_as_part(*value)
    return _array_as_part(name, value)


@lru_cache
def _ids_as_part(*ids: int) -> tuple[str, tuple[int, ...], Part]:
    return _array_as_part("seq_ids", ids)


def _array_as_part(name: str, value: Any) -> tuple[str, tuple[int, ...], Part]:
    code, array = as_array(name, value)
    if name.endswith("mask") and 0 in array.strides:  # the server broadcasts it again
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    small = array.nbytes <= _SMALL_BYTES
    return code, array.shape, array.tobytes() if small else array.ravel().view(np.uint8).data


@lru_cache
def _lay_out(*tensors: tuple[str, str, tuple[int, ...], int]) -> tuple[list[int], str]:
    """Their order in a file, and its header's entries, from each one's name, dtype, shape and size.
    Every decode step has the same."""
    widths = [size // (math.prod(shape) or 1) for _, _, shape, size in tensors]
    order = sorted(range(len(tensors)), key=lambda i: -widths[i])  # which keeps each one aligned
    entries, end = "", 0
    for name, code, shape, size in (tensors[i] for i in order):
        start, end = end, end + size
        entries += f',{to_json(name)}:{{"dtype":"{code}","shape":{[*shape]},'
        entries += f'"data_offsets":[{start},{end}]}}'
    return order, entries


def encode(tensors: Mapping[str, Any], options: Mapping[str, object]) -> list[Part]:
    """The parts of a safetensors file, in order."""
    described, parts = [], []
    for name, value in tensors.items():
        code, shape, part = _as_part(name, value)
        described.append((name, code, shape, len(part)))
        parts.append(part)
    order, entries = _lay_out(*described)
    header = f'{{"__metadata__":{{"options":{to_json(to_json(options))}}}{entries}'
    text = f"{header}{' ' * (~len(header) % 8)}}}".encode()
    return [len(text).to_bytes(8, "little") + text, *map(parts.__getitem__, order)]


def read_file(body: memoryview, like: object) -> tuple[dict[str, Any], dict[str, str]]:
    """A file's tensors, of the kind and on the device of `like`, and its metadata."""
    data = 8 + int.from_bytes(body[:8], "little")
    header = _from_json(str(body[8:data], "utf-8"))[0]
    metadata = header.pop("__metadata__")
    torch, tensors = torch_of(like), {}
    device = None if getattr(like, "is_cpu", True) else getattr(like, "device", None)
    for name, entry in header.items():
        dtype, shape, offset = (
            NAMES[entry["dtype"]],
            entry["shape"],
            data + entry["data_offsets"][0],
        )
        if torch:
            flat = torch.frombuffer(
                body, dtype=getattr(torch, dtype), count=math.prod(shape), offset=offset
            )
            tensors[name] = (flat.to(device) if device else flat).view(*shape or [()])
        else:  # NumPy knows bfloat16 once ml_dtypes is imported
            tensors[name] = np.ndarray(shape, dtype, body, offset)
    return tensors, metadata
