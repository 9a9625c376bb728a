"""Does offload pay? A real model end to end, with its attention here, in an Engine or on a server.

Where only decoding is timed, a cache is filled with the keys and values of one real prefill, and is
fed the text's own next tokens. Writes docs/offload.md and docs/offload.png.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch.nn.functional import pad
from transformers import DynamicCache, StaticCache

import attnd.hf
from bench import models, network
from bench.document import DOCS, cpu_kind, publish_for_cpu, table
from bench.launch import Server

BATCHES, STEPS = (1, 8), 4  # steps in a round, of which the first warms up
PAGE, MESSAGE = 64, 32  # tokens
FIGURES, RATIOS = ["decoding", "prefill"], ["local", "turn", "batch", "socket"]  # the parts


class Way(NamedTuple):
    label: str
    place: str  # dynamic or static, in transformers; or engine, server or socket
    dtype: str = "f32"
    sketch: bool = False
    link: str | None = None

    @property
    def local(self) -> bool:
        return self.place in ("dynamic", "static")


PLAIN, STATIC = Way("transformers", "dynamic"), Way("transformers, static cache", "static")
ENGINE, HTTP = Way("Engine, f32", "engine"), Way("HTTP, bf16", "server", "bf16")
SOCKET = Way("Unix socket, bf16", "socket", "bf16")
SMALLER = [
    Way("Engine, bf16", "engine", "bf16"),
    Way("Engine, int4", "engine", "int4"),
    Way("Engine, bf16 sketched", "engine", "bf16", True),
]
WAYS = [PLAIN, STATIC, ENGINE, *SMALLER, HTTP, Way("HTTP, bf16 sketched", "server", "bf16", True)]


class Decoded(NamedTuple):
    tokens_per_s: float
    logits: torch.Tensor
    bytes: int  # of the cache


def last_logits(model: Any, tokens: torch.Tensor, cache: Any, **given: Any) -> torch.Tensor:
    return torch.as_tensor(model(tokens, cache=cache, logits_to_keep=1, **given).logits[:, -1])


@torch.inference_mode()
def later_turn(name: str, url: str, prompt: list[int], handle: Any) -> tuple[float, list[float]]:
    """Runs in a new process. The clock starts once that has loaded the model."""
    attnd.hf.register(url)
    model, tokens = models.load(name), torch.tensor([prompt])
    model.set_attn_implementation("attnd")
    start = time.perf_counter()
    with (
        attnd.hf.RemoteCache.attach(model, handle)
        if handle
        else attnd.hf.RemoteCache(model, SOCKET.dtype, prefix=tokens)
    ) as cache:
        logits = last_logits(model, tokens[:, cache.get_seq_length() :], cache)
        return time.perf_counter() - start, logits[0].tolist()


class Bench:
    def __init__(self, name: str, most: int) -> None:
        self.name, self.model = name, models.load(name)
        self.tokens = models.real_tokens(name, 2 * most)
        self.contexts = [most // 16, most // 4, most - PAGE]
        self.longest = self.contexts[-1]
        self.clients: dict[str, attnd.Client] = {"engine": attnd.Engine()}

    @contextmanager
    def using(self, way: Way) -> Iterator[None]:
        if not way.local:
            attnd.hf.register(self.clients[way.place])
        self.model.set_attn_implementation("sdpa" if way.local else "attnd")
        with network.slowed(way.link) if way.link else nullcontext():
            yield

    def remote(self, way: Way, **settings: Any) -> attnd.hf.RemoteCache:
        return attnd.hf.RemoteCache(self.model, way.dtype, sketch=way.sketch, **settings)

    def delete_caches(self) -> None:
        for client in self.clients.values():
            for info in client.caches():
                client.cache(info.name).delete()

    # ---- The first token ----

    def first_token(self, way: Way, context: int, **given: Any) -> tuple[float, torch.Tensor, Any]:
        """Its seconds, its logits and the cache."""
        with self.using(way), ExitStack() as stack:
            start = time.perf_counter()
            cache: Any = DynamicCache(config=self.model.config)
            cache = cache if way.local else stack.enter_context(self.remote(way, **given))
            logits = last_logits(
                self.model, self.tokens[:, cache.get_seq_length() : context], cache
            )
            return time.perf_counter() - start, logits, cache

    @cached_property
    def plain(self) -> tuple[float, torch.Tensor, Any]:
        """transformers' own prefill of the longest context: the faster of two runs."""
        return min((self.first_token(PLAIN, self.longest) for _ in range(2)), key=lambda r: r[0])

    def prefill(self) -> str:
        rows = defaultdict(list)
        for context in self.contexts:
            for way in ENGINE, HTTP:
                for label in way.label, f"{way.label}, with a prefix hit":
                    seconds = self.first_token(way, context, prefix=self.tokens[:, :context])[0]
                    rows[label].append(f"{seconds:.2f}")
                self.delete_caches()
            plain = self.plain if context == self.longest else self.first_token(PLAIN, context)
            rows[PLAIN.label].append(f"{plain[0]:.2f}")
        header = ["Seconds to the first token", *map(str, self.contexts)]
        return table(header, ([label, *cells] for label, cells in rows.items()))

    # ---- Decoding ----

    def history(self, length: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(e.keys[:, :, :length], e.values[:, :, :length]) for e in self.plain[2].layers]

    def filled(self, way: Way, lengths: list[int], room: int) -> Any:
        """A cache with rows of these lengths, left-padded."""
        width = max(lengths)
        cache: Any = DynamicCache(config=self.model.config)
        if way != PLAIN:
            cache = StaticCache(self.model.config, width + room) if way.local else self.remote(way)
        for layer, parts in enumerate(self.history(width)):
            rows = ([pad(t[:, :, :n], (0, 0, width - n, 0)) for n in lengths] for t in parts)
            cache.update(*map(torch.cat, rows), layer)
            cache.get_mask_sizes(1, 0)  # which sends them
        return cache

    def publish(self, way: Way, conversation: torch.Tensor) -> None:
        """Leaves what a turn on these tokens would, with the prefill's keys and values."""
        with self.remote(way, prefix=conversation) as cache:
            assert cache._prefix
            sequence = cache.sequence_ids[0]
            for layer, (k, v) in enumerate(self.history(len(conversation))):
                cache.remote.write(k, v, layer=layer, position=0, seq_ids=[sequence])
            cache.remote.publish(sequence, conversation, cache._prefix.salt)

    def decode(
        self,
        ways: list[Way],
        make: Callable[[Way], Any],
        tokens: torch.Tensor,
        mask: torch.Tensor | None = None,
    ) -> dict[Way, Decoded]:
        """Each way's cache gets these tokens one by one. The ways take turns, round by round."""
        times: dict[Way, list[float]] = defaultdict(list)
        logits, caches = defaultdict(list), {}
        for way in ways:
            with self.using(way._replace(link=None)):
                caches[way] = make(way)
        start = int(caches[ways[0]].get_seq_length())
        for steps in torch.arange(tokens.shape[1]).split(STEPS):
            for way in ways:
                with self.using(way):
                    for step in steps.tolist():
                        given = {} if mask is None else padded(mask, start + step, start + step + 1)
                        began = time.perf_counter()
                        last = last_logits(self.model, tokens[:, step, None], caches[way], **given)
                        times[way] += [time.perf_counter() - began] * (step % STEPS > 0)
                        logits[way].append(last)
        found = {}
        for way, cache in caches.items():
            size = 0 if way.local else cache.remote.info().bytes
            size += sum(e.keys.nbytes + e.values.nbytes for e in cache.layers if way.local)
            speed = len(tokens) / statistics.median(times[way])
            found[way] = Decoded(speed, torch.cat(logits[way]), size)
        self.delete_caches()
        return found

    def decode_copies(
        self, ways: list[Way], context: int, batch: int, rounds: int
    ) -> dict[Way, Decoded]:
        tokens = self.tokens[:, context : context + rounds * STEPS].expand(batch, -1)
        return self.decode(
            ways, lambda w: self.filled(w, [context] * batch, rounds * STEPS), tokens
        )

    def decoding(self, link: str | None, plotted: bool) -> str:
        ways = WAYS + [HTTP._replace(label=f"{HTTP.label}, {link}", link=link)] * bool(link)
        cases = [(context, batch) for batch in BATCHES for context in self.contexts]
        found = {case: self.decode_copies(ways, *case, rounds=2) for case in cases}
        last, label = found[cases[-1]], self.name.split("/")[1]
        if plotted:
            plot(found, ways, self.contexts, f"{label} on two cores: {cpu_kind()}")
        rows = [
            [
                way.label,
                *(f"{found[case][way].tokens_per_s:.1f}" for case in cases),
                f"{models.pcc(last[way].logits, last[PLAIN].logits):.5f}",
                f"{(16 << 30) / last[way].bytes * BATCHES[-1]:.0f}",
            ]
            for way in ways
        ]
        header = [f"{label}, tokens a second", *(f"{b} at {c}" for c, b in cases)]
        return table([*header, "Logits' PCC", "Sequences in 16 GiB"], rows)

    # ---- Rows that compare attnd with transformers ----

    def local(self) -> list[list[str]]:
        """Each is the faster of two runs."""
        theirs, expected, _ = self.plain
        ours = [self.first_token(SOCKET, self.longest, prefill="local") for _ in range(2)]
        mine = min(run[0] for run in ours)
        label = f'First token at {self.longest}, with `prefill="local"`'
        ratio, pcc = f"{mine / theirs:.2f} times as long", models.pcc(ours[0][1], expected)
        return [[label, f"{mine:.2f} s", f"{theirs:.2f} s", ratio, f"{pcc:.5f}"]]

    def turn(self) -> list[list[str]]:
        """The stored tokens end half-way through a page, which a prefix must compute again."""
        stored, (theirs, expected, _) = self.longest - MESSAGE, self.plain
        with self.using(SOCKET):
            self.publish(SOCKET, self.tokens[0, :stored])
            handles = {"`prefix`": None, "`attach`": self.filled(SOCKET, [stored], 0).detach()}
        given = self.name, self.clients["socket"].url, self.tokens[0, : self.longest].tolist()
        rows = []
        for route, handle in handles.items():
            with multiprocessing.get_context("spawn").Pool(1) as process:
                mine, logits = process.apply(later_turn, (*given, handle))
            label = f"A later turn at {self.longest} in a new process, by {route}"
            ratio, pcc = theirs / mine, models.pcc(torch.tensor(logits), expected)
            times = f"{mine:.2f} s", f"{theirs:.2f} s"
            rows.append([label, *times, f"{ratio:.1f} times sooner", f"{pcc:.5f}"])
        self.delete_caches()
        return rows

    def batch(self) -> list[list[str]]:
        """The conversations differ in length, and in their first token, so they share no pages."""
        count, steps = BATCHES[-1], 3 * STEPS
        lengths = [self.longest - row * (self.longest // 100) for row in range(count)]
        width = lengths[0]
        ids = torch.cat([pad(self.tokens[:, : n + steps], (width - n, 0)) for n in lengths])
        mask = (torch.arange(width + steps) >= width - torch.tensor(lengths)[:, None]).long()
        ids[range(count), [width - n for n in lengths]] = torch.arange(count)

        def make(way: Way) -> Any:
            if way.local:
                return self.filled(way, lengths, steps)
            for row, length in enumerate(lengths):
                self.publish(way, ids[row, width - length : width])
            cache = self.remote(way, prefix=ids[:, :width], attention_mask=mask[:, :width])
            assert cache.matched >= width - PAGE
            rest = ids[:, cache.matched : width]
            last_logits(self.model, rest, cache, **padded(mask, cache.matched, width))
            return cache

        found = self.decode([STATIC, SOCKET, *SMALLER], make, ids[:, width:], mask)
        return over_static(f"{count} stored conversations of {lengths[-1]} to {width}", found)

    def socket(self) -> list[list[str]]:
        ways = [STATIC, SOCKET._replace(label="Unix socket, f32", dtype="f32"), SOCKET]
        found = self.decode_copies(ways, self.contexts[1], 1, rounds=10)
        return over_static(f"One sequence at {self.contexts[1]}", found)


def padded(mask: torch.Tensor, start: int, end: int) -> dict[str, torch.Tensor]:
    """A call's arguments for these columns of a left-padded batch."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}


def over_static(case: str, found: dict[Way, Decoded]) -> list[list[str]]:
    static = found.pop(STATIC)
    return [
        [
            f"{case}: {way.label}",
            *(f"{each.tokens_per_s:.1f} tokens/s" for each in (ours, static)),
            f"{ours.tokens_per_s / static.tokens_per_s:.2f} times as fast",
            f"{models.pcc(ours.logits, static.logits):.5f}",
        ]
        for way, ours in found.items()
    ]


def plot(
    found: dict[tuple[int, int], dict[Way, Decoded]],
    ways: list[Way],
    contexts: list[int],
    title: str,
) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, batch in zip(figure.subplots(1, 2), BATCHES, strict=True):
        for way in ways:
            style = {"engine": "-", "server": "--"}.get(way.place, ":")
            speeds = [found[context, batch][way].tokens_per_s for context in contexts]
            axes.plot(contexts, speeds, f"o{style}", label=way.label, ms=4)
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
    known = ["cluster", *FIGURES, *RATIOS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(known)}; by default, all")
    parser.add_argument("--tokens", type=int, help="a shorter context; nothing is then written")
    given = parser.parse_args()
    if unknown := {*given.parts} - {*known}:
        parser.error(f"there is no part {unknown.pop()!r}")
    parts = [part for part in known if part in (given.parts or known)]
    if "cluster" in parts:
        size = [str(given.tokens)] if given.tokens else []
        subprocess.check_call([sys.executable, "-m", "bench.cluster", *size])
        parts.remove("cluster")
    if not parts:
        return
    subject = models.subject()
    bench = Bench(subject.name, given.tokens or subject.context)
    os.environ["HF_HUB_OFFLINE"] = "1"  # for new processes, which may have no network
    link = network.isolate() if "decoding" in parts else None
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/attnd.sock"
        with Server("--cache-memory=8G", "--log=none", f"--socket={path}") as server:
            bench.clients["server"] = attnd.Client(server.url)
            bench.clients["socket"] = attnd.Client(f"unix://{path}")
            for part in parts:
                start, arguments = time.monotonic(), (link, not given.tokens) * (part == "decoding")
                found[part] = getattr(bench, part)(*arguments)
                print(f"The part {part} took {time.monotonic() - start:.0f} s.", flush=True)

    figures = "\n\n".join(found[part] for part in FIGURES if part in found)
    header = [subject.label, "attnd", "transformers", "Ratio", "Logits' PCC"]
    ratios = table(header, [row for part in RATIOS for row in found.get(part, ())])
    for section, needed, text in ("offload", FIGURES, figures), ("ratios", RATIOS, ratios):
        if found.keys() >= {*needed} and not given.tokens:
            publish_for_cpu("offload.md", section, text)
        elif found.keys() & needed:
            print(f"\n{text}\n")


if __name__ == "__main__":
    main()
