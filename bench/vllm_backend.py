"""One layer's call in our vLLM backend and in vLLM's own: the write, and then attention.

It runs in vLLM's environment. What each prepares once for all layers is not timed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

import attnd
from attnd.vllm.pages import LatentLayer, Layer, Step
from bench.document import publish_for_cpu, table
from bench.vllm_kernel import BLOCK, instruction_set, load_library
from bench.wire import in_turns, timed

HEADS, KV_HEADS, WIDTH = 32, 8, 128
LATENT_HEADS, LATENT_WIDTH, LATENT_RANK, LATENT_BLOCK = 16, 576, 512, 16  # DeepSeek-V2-Lite
Run = Callable[[], torch.Tensor]


class Load(NamedTuple):
    queries: list[int]
    keys: list[int]
    shared: int = 0  # the first keys of each
    pages: str = "auto"  # vLLM's name for their dtype, or "latent"


LOADS = {
    "Prefill, 2k": Load([2048], [2048]),
    "A chunk of 512 at 8k": Load([512], [8192]),
    "Decoding, 1 at 256": Load([1], [256]),
    "Decoding, 1 at 32k": Load([1], [32768]),
    "Decoding, 16 at 4k": Load([1] * 16, [4096 - 37 * i for i in range(16)]),
    "A chunk of 256 beside 8 steps": Load([1] * 8 + [256], [2048] * 9),
    "Decoding, 32 on one prefix of 16k": Load([1] * 32, [16384 + 100] * 32, 16384),
    "fp8 pages, decoding, 1 at 32k": Load([1], [32768], pages="fp8_e4m3"),
    "fp8 pages, a chunk of 512 at 2k": Load([512], [2048], pages="fp8_e4m3"),
    "Latent, decoding, 4 at 4k": Load([1] * 4, [4096] * 4, pages="latent"),
}


def step_of(table: torch.Tensor, queries: list[int], keys: list[int], block: int = BLOCK) -> Step:
    spans = [torch.arange(k - q, k) for q, k in zip(queries, keys, strict=True)]
    slots = [
        row[span // block] * block + span % block for row, span in zip(table, spans, strict=True)
    ]
    starts = torch.tensor([0, *queries]).cumsum(0).int()
    return Step(sum(queries), starts, torch.tensor(keys).int(), table, torch.cat(slots))


def contenders(engine: attnd.Engine, load: Load, dtype: torch.dtype) -> list[Run]:
    batch, columns, shared = len(load.keys), -(-max(load.keys) // BLOCK), load.shared // BLOCK
    count = shared + batch * (columns - shared)
    numbers = torch.randperm(count).int()
    table = torch.cat([numbers[:shared].expand(batch, -1), numbers[shared:].view(batch, -1)], 1)
    fp8 = torch.float8_e4m3fn if load.pages == "fp8_e4m3" else None
    step, layer = step_of(table, load.queries, load.keys), Layer(engine, WIDTH**-0.5, fp8=fp8)
    stored = torch.uint8 if fp8 else dtype

    def normal(*shape: int) -> torch.Tensor:
        """Numbers that the pages hold exactly, since vLLM truncates to fp8 where we round."""
        return torch.randn(shape).to(fp8 or dtype).to(dtype)

    fused = normal(step.num_actual_tokens, HEADS + 2 * KV_HEADS, WIDTH)
    q, k, v = fused.split([HEADS, KV_HEADS, KV_HEADS], 1)
    outputs: list[torch.Tensor]
    pages, outputs = (
        torch.empty(count, KV_HEADS, BLOCK, 2 * WIDTH, dtype=stored),
        [q.clone(), q.clone()],
    )
    cache = torch.empty(count, KV_HEADS, 2 * BLOCK, WIDTH, dtype=stored).chunk(2, 2)

    ops, isa, unscaled = torch.ops._C, instruction_set(q), (1.0, 1.0, load.pages)
    old, slots = normal(2, count * BLOCK, KV_HEADS, WIDTH), torch.arange(count * BLOCK)
    ops.cpu_attn_reshape_and_cache(*old, *cache, slots, isa, *unscaled)
    layer.write(old[0], old[1], pages, slots)
    sizes = (batch, HEADS, KV_HEADS, WIDTH, step.seq_lens, dtype, step.query_start_loc)
    schedule = ops.get_scheduler_metadata(*sizes, True, -1, isa, True, None, load.pages)
    options = (WIDTH**-0.5, True, None, -1, table, 0.0, schedule, None, None, *unscaled)

    def theirs() -> torch.Tensor:
        ops.cpu_attn_reshape_and_cache(k, v, *cache, step.slot_mapping, isa, *unscaled)
        lengths = step.query_start_loc, step.seq_lens
        ops.cpu_attention_with_kv_cache(q, *cache, outputs[0], *lengths, *options)
        return outputs[0]

    def ours() -> torch.Tensor:
        layer.attend(q, k, v, pages, step, outputs[1])
        return outputs[1]

    return [theirs, ours]


def latent_contenders(engine: attnd.Engine, load: Load, dtype: torch.dtype) -> list[Run]:
    """Only attention, since vLLM stores latent keys in Python."""
    batch, scale = len(load.keys), 192**-0.5
    table = torch.randperm(sum(load.keys) // LATENT_BLOCK).int().view(batch, -1)
    step = step_of(table, load.queries, load.keys, LATENT_BLOCK)
    layer = LatentLayer(engine, LATENT_RANK, scale)
    pages = torch.randn(table.numel(), LATENT_BLOCK, LATENT_WIDTH).to(dtype)
    q = torch.randn(batch, LATENT_HEADS, LATENT_WIDTH).to(dtype)
    first, second = (q.new_empty(batch, LATENT_HEADS, LATENT_RANK) for _ in range(2))

    def theirs() -> torch.Tensor:
        torch.ops._C.mla_decode_kvcache(first, q, pages, scale, table, step.seq_lens)
        return first

    def ours() -> torch.Tensor:
        layer.attend(q, None, None, pages, step, second)
        return second

    return [theirs, ours]


def main() -> None:
    load_library()
    engine, rows = attnd.Engine(), []
    for name, load in LOADS.items():
        if "fp8" in load.pages and not torch.cpu._is_avx512_supported():
            continue  # vLLM has no such kernel
        rows.append([name])
        for dtype in torch.float32, torch.bfloat16:
            runs = (latent_contenders if load.pages == "latent" else contenders)(
                engine, load, dtype
            )
            torch.testing.assert_close(runs[0](), runs[1](), atol=0.02, rtol=0.02)
            times = in_turns(dict(enumerate(map(timed, runs))), rounds=3, rest_s=0)
            rows[-1] += [f"{times[1]:.3g}", f"{times[0] / times[1]:.2f}"]
    header = ["An 8B model's layer", "f32, ms", "vLLM / attnd", "bf16, ms", "vLLM / attnd"]
    publish_for_cpu("vllm.md", "backend", table(header, rows))


if __name__ == "__main__":
    main()
