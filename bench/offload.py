"""Does offload pay? A real model end to end, with its attention here, in an Engine or on a server.

Every decode starts from the keys and values of one real prefill, copied for each sequence, and is
fed the text's own next tokens. Writes docs/offload.md and docs/offload.png.
"""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from transformers import DynamicCache, StaticCache

import attnd.hf
from bench import models, network
from bench.document import DOCS, cpu_kind, publish_for_cpu, table
from bench.launch import Server

BATCHES, TURNS, STEPS = (1, 8), 2, 4  # steps in a turn, of which the first warms up


class Way(NamedTuple):
    label: str
    place: str  # dynamic or static, in transformers; or engine or server
    dtype: str = "f32"
    sketch: bool = False
    link: str | None = None

    @property
    def local(self) -> bool:
        return self.place in ("dynamic", "static")


WAYS = [
    Way("transformers", "dynamic"),
    Way("transformers, static cache", "static"),
    Way("Engine, f32", "engine"),
    Way("Engine, bf16", "engine", "bf16"),
    Way("Engine, int4", "engine", "int4"),
    Way("Engine, bf16 sketched", "engine", "bf16", True),
    Way("HTTP, bf16", "server", "bf16"),
    Way("HTTP, bf16 sketched", "server", "bf16", True),
]


class Bench:
    def __init__(self, model: Any, tokens: torch.Tensor, url: str) -> None:
        self.model, self.tokens = model, tokens
        self.engine, self.client = attnd.Engine(), attnd.Client(url)

    @contextmanager
    def using(self, way: Way) -> Iterator[None]:
        attnd.hf.register(self.engine if way.place == "engine" else self.client)
        self.model.set_attn_implementation("sdpa" if way.local else "attnd")
        with network.slowed(way.link) if way.link else nullcontext():
            yield

    def cache(self, way: Way, length: int, stack: ExitStack, **settings: Any) -> Any:
        if way.place == "static":
            return StaticCache(self.model.config, max_cache_len=length)
        if way.local:
            return DynamicCache(config=self.model.config)
        remote = attnd.hf.RemoteCache(self.model, way.dtype, sketch=way.sketch, **settings)
        return stack.enter_context(remote)

    def run(self, tokens: torch.Tensor, cache: Any) -> tuple[float, torch.Tensor]:
        start = time.perf_counter()
        logits = self.model(tokens, cache=cache, logits_to_keep=1).logits
        return time.perf_counter() - start, logits[0]

    def first_token(self, way: Way, context: int) -> tuple[list[float], Any]:
        """Seconds for the prompt, and for attnd then again with a prefix hit. And the cache."""
        prompt, times = self.tokens[:, :context], []
        for _ in range(1 if way.local else 2):
            with self.using(way), ExitStack() as stack:
                start = time.perf_counter()
                cache = self.cache(way, context, stack, prefix=prompt)
                self.run(prompt[:, getattr(cache, "matched", 0) :], cache)
                times.append(time.perf_counter() - start)
        if not way.local:
            cache.remote.delete()
        return times, cache

    def decode(
        self, ways: list[Way], history: Any, context: int, batch: int
    ) -> dict[Way, tuple[float, torch.Tensor, float]]:
        """Tokens a second, logits, and bytes a token, for each way. They take turns."""
        times: dict[Way, list[float]] = defaultdict(list)
        logits, caches = defaultdict(list), {}
        with ExitStack() as stack:
            for way in ways:
                with self.using(way._replace(link=None)):
                    caches[way] = self.cache(way, context + TURNS * STEPS, stack)
                    for i, layer in enumerate(history.layers):
                        rows = (
                            each.expand(batch, -1, -1, -1) for each in (layer.keys, layer.values)
                        )
                        caches[way].update(*rows, i)
                    caches[way].get_mask_sizes(1, 0)  # which sends them
            for turn in range(TURNS):
                for way in ways:
                    with self.using(way):
                        for step in range(STEPS):
                            token = self.tokens[:, context + turn * STEPS + step].expand(batch, 1)
                            seconds, last = self.run(token, caches[way])
                            times[way] += [seconds] * (step > 0)
                            logits[way].append(last)
            raw = sum(layer.keys.nbytes + layer.values.nbytes for layer in history.layers)
            return {
                way: (
                    batch / statistics.median(times[way]),
                    torch.cat(logits[way]),
                    (raw if way.local else caches[way].remote.info().bytes / batch) / context,
                )
                for way in ways
            }


def plot(speeds: dict[Way, dict[tuple[int, int], float]], contexts: list[int], title: str) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, batch in zip(figure.subplots(1, 2), BATCHES, strict=True):
        for way, speed in speeds.items():
            style = {"engine": "-", "server": "--"}.get(way.place, ":")
            axes.plot(
                contexts, [speed[c, batch] for c in contexts], f"o{style}", label=way.label, ms=4
            )
        axes.set(
            xscale="log", title=f"Batch of {batch}", xlabel="Tokens of context", ylim=(0, None)
        )
        axes.set_xticks(contexts, map(str, contexts))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("Decoded tokens a second")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    figure.suptitle(title)
    figure.savefig(DOCS / "offload.png", dpi=100)


@torch.inference_mode()
def main() -> None:
    subject = models.subject()
    model, tokens = models.load(subject.name), models.real_tokens(subject.name, subject.context)
    contexts = [subject.context // 16, subject.context // 4, subject.context - 64]
    link = network.isolate()
    ways = WAYS + [Way(f"HTTP, bf16, {link}", "server", "bf16", link=link)] * bool(link)
    speeds: dict[Way, dict[tuple[int, int], float]] = {way: {} for way in ways}
    starts: dict[str, list[str]] = defaultdict(list)
    with Server("--cache-memory=8G") as server:
        bench = Bench(model, tokens, server.url)
        bench.first_token(WAYS[0], 64)
        for context in contexts:
            for way in WAYS[6], WAYS[2], WAYS[0]:
                times, history = bench.first_token(way, context)
                for suffix, seconds in zip(("", ", with a prefix hit"), times, strict=False):
                    starts[way.label + suffix].append(f"{seconds:.2f}")
            for batch in BATCHES:
                found = bench.decode(ways, history, context, batch)
                for way in ways:
                    speeds[way][context, batch] = found[way][0]
                print(context, batch, *(f"{each[0]:.1f}" for each in found.values()), flush=True)
    rows = [
        [
            way.label,
            *(f"{speeds[way][c, b]:.1f}" for b in BATCHES for c in contexts),
            f"{models.pcc(found[way][1], found[WAYS[0]][1]):.5f}",
            f"{(16 << 30) / found[way][2] / contexts[-1]:.0f}",
        ]
        for way in ways
    ]
    header = [
        f"{subject.label}, tokens a second",
        *(f"{b} at {c}" for b in BATCHES for c in contexts),
    ]
    decoding = table([*header, "Logits' PCC", "Sequences in 16 GiB"], rows)
    prefill = table(
        ["Seconds to the first token", *map(str, contexts)],
        [[k, *starts[k]] for k in sorted(starts)],
    )
    publish_for_cpu("offload.md", "offload", f"{decoding}\n\n{prefill}")
    plot(speeds, contexts, f"{subject.label} on two cores: {cpu_kind()}")


if __name__ == "__main__":
    main()
