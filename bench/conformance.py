"""Runs the conformance suite on the CPU kernels of PyTorch, OpenVINO and ONNX Runtime."""

from __future__ import annotations

import functools
from typing import Any

import onnx
import onnxruntime
import openvino
import openvino.opset13 as opset
import torch
from numpy.typing import NDArray

import attnd

Array = NDArray[Any]


def pytorch(
    q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False, scale: Any = None
) -> Any:
    if causal and mask is not None:
        raise NotImplementedError("a mask together with causal")
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return sdpa(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)


@functools.cache
def _compiled(kinds: tuple[Any, ...], causal: bool) -> Any:
    inputs = [opset.parameter([-1] * 4, kind) for kind in kinds]
    model = openvino.Model([opset.scaled_dot_product_attention(*inputs, causal=causal)], inputs)
    return openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def open_vino(q: Array, k: Array, v: Array, mask: Array | None = None, causal: bool = False) -> Any:
    if causal and mask is not None:
        raise NotImplementedError("a mask together with causal")
    tensors = [each for each in (q, k, v, mask) if each is not None]
    return _compiled(tuple(each.dtype for each in tensors), causal)(tensors)[0]


def onnx_runtime(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Any:
    """The standard Attention operator."""
    helper = onnx.helper
    feed = {
        name: each for name, each in zip("qkvm", (q, k, v, mask), strict=True) if each is not None
    }
    settings: dict[str, Any] = {"is_causal": int(causal), "scale": scale, "softcap": softcap}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in [*feed.items(), ("y", q[..., :1].repeat(v.shape[-1], -1))]
    ]
    node = helper.make_node("Attention", [*feed], ["y"], **settings)
    graph = helper.make_graph([node], "attention", inputs[:-1], inputs[-1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


def main() -> None:
    kernels: list[tuple[Any, Any, list[str] | None]] = [
        (torch, pytorch, None),
        (openvino, open_vino, ["f32", "f16"]),
        (onnxruntime, onnx_runtime, ["f32", "f16"]),
    ]
    for library, kernel, dtypes in kernels:
        print(f"\n{library.__name__} {library.__version__}", flush=True)
        print(attnd.check(kernel, dtypes=dtypes, progress=False))


if __name__ == "__main__":
    main()
