"""The peers' attention, each in every form that might be its fastest."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
import openvino
import openvino.opset13 as opset
import torch

from bench.wire import timed

VLLM_PYTHON = Path(sys.prefix) / "vllm/bin/python"


class Kernel(NamedTuple):
    output: torch.Tensor
    ms: Callable[[], float]  # runs it again


def in_process(run: Callable[[], torch.Tensor]) -> Kernel:
    return Kernel(run(), timed(run))


class Problem(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool

    def forms(self) -> Iterator[Problem]:
        """The problem as it is, and without grouped heads, which some peers handle badly."""
        yield self
        batch, kv_heads, _, width = self.k.shape
        group = self.q.shape[1] // kv_heads
        if group > 1 and self.causal:
            k, v = (tensor.repeat_interleave(group, 1) for tensor in (self.k, self.v))
            yield self._replace(k=k, v=v)
        elif group > 1:
            yield self._replace(q=self.q.reshape(batch, kv_heads, -1, width))

    @property
    def grouped(self) -> bool:
        return self.q.shape[1] != self.k.shape[1]


def pytorch(problem: Problem, threads: int) -> Kernel | None:
    torch.set_num_threads(threads)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return in_process(
        lambda: sdpa(*problem[:3], is_causal=problem.causal, enable_gqa=problem.grouped)
    )


def open_vino(problem: Problem, threads: int) -> Kernel | None:
    if problem.grouped or problem.q.dtype == torch.float16:
        return None
    dtype = openvino.Type.bf16 if problem.q.dtype == torch.bfloat16 else openvino.Type.f32
    inputs = [opset.parameter(list(tensor.shape), dtype) for tensor in problem[:3]]
    model = openvino.Model(
        [opset.scaled_dot_product_attention(*inputs, causal=problem.causal)], inputs
    )
    config = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": dtype.get_type_name(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
    output = torch.empty_like(problem.q)

    def shared(tensor: torch.Tensor) -> Any:
        bits = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        return openvino.Tensor(bits.numpy(), openvino.Shape(list(tensor.shape)), dtype)

    request.set_input_tensors({i: shared(tensor) for i, tensor in enumerate(problem[:3])})
    request.set_output_tensor(0, shared(output))

    def run() -> torch.Tensor:
        request.infer(share_outputs=True)
        return output.view_as(problem.q)  # which also keeps the shared inputs alive

    return in_process(run)


def onnx_runtime(problem: Problem, threads: int, contrib: bool = False) -> Kernel | None:
    """The standard Attention operator, or Microsoft's MultiHeadAttention."""
    if problem.q.dtype == torch.bfloat16 or (contrib and problem.grouped):
        return None
    batch, heads, queries, _ = problem.q.shape
    feed = dict(zip("qkv", (tensor.numpy() for tensor in problem[:3]), strict=True))
    if contrib:
        feed["q"] = problem.q.transpose(1, 2).reshape(batch, queries, -1).contiguous().numpy()
        node = onnx.helper.make_node(
            "MultiHeadAttention",
            list(feed),
            ["y"],
            domain="com.microsoft",
            num_heads=heads,
            unidirectional=int(problem.causal),
        )
    else:
        node = onnx.helper.make_node("Attention", list(feed), ["y"], is_causal=int(problem.causal))
    dtype = onnx.helper.np_dtype_to_tensor_dtype(feed["q"].dtype)
    inputs = [onnx.helper.make_tensor_value_info(name, dtype, feed[name].shape) for name in feed]
    graph = onnx.helper.make_graph(
        [node], "attention", inputs, [onnx.helper.make_tensor_value_info("y", dtype, None)]
    )
    opsets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )

    def run() -> torch.Tensor:
        output = torch.from_numpy(session.run(None, feed)[0])
        return output.view(batch, queries, heads, -1).transpose(1, 2) if contrib else output

    return in_process(run)


def vllm(problem: Problem, threads: int) -> Kernel | None:
    with tempfile.TemporaryDirectory() as folder:
        torch.save(list(problem[:3]), f"{folder}/problem.pt")
        script = Path(__file__).with_name("vllm_kernel.py")
        process = subprocess.Popen(
            [VLLM_PYTHON, script, folder, str(problem.causal), str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

        def ms() -> float:
            assert process.stdout
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        weakref.finalize(ms, process.communicate)
        ms()
        return Kernel(torch.load(f"{folder}/output.pt"), ms)


PEERS: dict[str, list[Callable[[Problem, int], Kernel | None]]] = {
    f"PyTorch {torch.__version__.split('+')[0]}": [pytorch],
    f"OpenVINO {openvino.__version__.split('-')[0]}": [open_vino],
    f"ONNX Runtime {onnxruntime.__version__}": [
        onnx_runtime,
        lambda problem, threads: onnx_runtime(problem, threads, contrib=True),
    ],
    "vLLM 0.32": [vllm],
}
