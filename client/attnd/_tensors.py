"""NumPy and PyTorch tensors as safetensors, without copying what is contiguous on the CPU."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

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


def torch_of(value: object) -> Any:
    """The torch module if `value` is a tensor of it, else None. It never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None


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


def encode(tensors: Mapping[str, Any], options: Mapping[str, object]) -> list[Part]:
    """The parts of a safetensors file, in order."""
    arrays = [(name, *as_array(name, value)) for name, value in tensors.items()]
    arrays.sort(key=lambda entry: -entry[2].itemsize)  # which keeps each one aligned
    header = f'{{"__metadata__":{{"options":{json.dumps(to_json(options))}}}'
    parts: list[Part] = [b""]
    end = 0
    for name, code, array in arrays:
        if name.endswith("mask") and 0 in array.strides:  # the server broadcasts it again
            array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        start, end = end, end + array.nbytes
        header += f',{to_json(name)}:{{"dtype":"{code}","shape":{[*array.shape]},'
        header += f'"data_offsets":[{start},{end}]}}'
        parts.append(array.ravel().view(np.uint8).data)
    text = f"{header}{' ' * (~len(header) % 8)}}}".encode()
    parts[0] = len(text).to_bytes(8, "little") + text
    return parts


def read_file(body: memoryview, like: object) -> tuple[dict[str, Any], dict[str, str]]:
    """A file's tensors, of the kind and on the device of `like`, and its metadata."""
    data = 8 + int.from_bytes(body[:8], "little")
    header = json.loads(str(body[8:data], "utf-8"))
    metadata = header.pop("__metadata__")
    torch, tensors = torch_of(like), {}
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
            tensors[name] = flat.view(shape).to(getattr(like, "device", None))
        else:  # NumPy knows bfloat16 once ml_dtypes is imported
            tensors[name] = np.ndarray(shape, dtype, body, offset)
    return tensors, metadata
