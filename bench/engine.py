"""attnd.Engine against PyTorch's SDPA, with all overhead, and the time of a diagnosis."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnd
from bench.document import publish_for_cpu, table
from bench.wire import in_turns, timed

HEADS = {"12 heads of 64": (12, 12, 64), "32/8 heads of 128": (32, 8, 128)}
LENGTHS = [(1, 128), (1, 1024), (1, 8192), (128, 128), (1024, 1024)]


def tensors(
    heads: tuple[int, int, int], queries: int, keys: int, dtype: torch.dtype, strided: bool
) -> list[torch.Tensor]:
    """Strided ones are slices of one projection, as a model has them."""
    fused = torch.randn(1, keys, heads[0] + 2 * heads[1], heads[2]).to(dtype)
    q, k, v = fused.transpose(1, 2).split([heads[0], heads[1], heads[1]], 1)
    return [each if strided else each.contiguous() for each in (q[:, :, -queries:], k, v)]


def ratio(engine: attnd.Engine, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    options = {"is_causal": q.shape[2] > 1, "enable_gqa": q.shape[1] != k.shape[1]}
    calls: list[Callable[..., torch.Tensor]] = [sdpa, engine.scaled_dot_product_attention]
    runs = [partial(call, q, k, v, **options) for call in calls]
    torch.testing.assert_close(runs[0](), runs[1](), atol=0.02, rtol=0.02)
    times = in_turns(dict(enumerate(map(timed, runs))), rounds=3, turn_s=0.06, rest_s=0)
    return f"{times[0] / times[1]:.2f}"


def tiny_calls(engine: attnd.Engine) -> str:
    arrays = np.ones((3, 1, 1, 4, 16), np.float32)
    runs = [
        partial(engine.attention, *operands, **options)
        for operands, options in (
            (arrays, {}),
            (arrays, {"verify": "none"}),
            (torch.from_numpy(arrays), {"verify": "none"}),
        )
    ]
    times = [1e3 * ms for ms in in_turns(dict(enumerate(map(timed, runs)))).values()]
    return (
        "A tiny call takes {:.0f} µs on NumPy arrays, or {:.0f} µs with `verify=none`, and then "
        "{:.0f} µs on PyTorch's tensors.".format(*times)
    )


def diagnosis(engine: attnd.Engine) -> str:
    q, k, v = torch.randn(3, 1, 32, 2048, 80)
    right = engine.attention(q, k, v, causal=True).output
    outputs = [right, engine.attention(q, k, v, causal=True, scale=0.1).output, right.roll(1, 1)]
    runs: list[Callable[[], object]] = [
        partial(engine.attention, q, k, v, causal=True, verify="none")
    ]
    runs += [partial(engine.diagnose, q, k, v, each, causal=True) for each in outputs]
    own, *times = in_turns(dict(enumerate(map(timed, runs))), rounds=2).values()
    return (
        "A diagnosis of `phi2` in f32 takes {:.0f} times as long as its attention if it passes, "
        "{:.0f} times for a wrong scale,\nand {:.0f} times for swapped heads.".format(
            *(t / own for t in times)
        )
    )


def main() -> None:
    engine = attnd.Engine()
    rows = [
        [f"{name}, {dtype}".replace("torch.", "") + ", strided" * strided]
        + [ratio(engine, *tensors(heads, *lengths, dtype, strided)) for lengths in LENGTHS]
        for name, heads in HEADS.items()
        for dtype in (torch.float32, torch.bfloat16)
        for strided in (False, True)
    ]
    header = [
        f"PyTorch {torch.__version__.split('+')[0]} / attnd",
        *(f"{q} by {k}" for q, k in LENGTHS),
    ]
    text = f"{table(header, rows)}\n\n{tiny_calls(engine)}\n{diagnosis(engine)}"
    publish_for_cpu("performance.md", "engine", text)


if __name__ == "__main__":
    main()
