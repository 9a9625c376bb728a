"""Measures attnd under llama.cpp, and writes the figures into docs/llama.md and docs/llama.png."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bench.document import DOCS, cpu_kind, publish_for_cpu, table
from bench.launch import BINARY
from bench.llama import models, op
from bench.llama.contenders import (
    IK,
    OURS,
    STOCK,
    STOCK_NO_FLASH,
    THREADS,
    Contender,
    take_turns,
)
from bench.llama.ggml import BUILD, CACHE_TYPES, TYPES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = models.Shape("1B", 2048, 8192, 4, 16), models.Shape("8B", 4096, 14336, 2, 32)


class Effort(NamedTuple):
    depths: tuple[int, ...] = (0, 2048, 8192, 32768)
    prompt: int = 128  # tokens
    steps: int = 4
    seconds: float = 2  # for one comparison
    beyond_cache: int = 1 << 28  # bytes that a decode step of the op alone reads, at least
    sparse_context: int = 8192


SMOKE = Effort(
    depths=(0, 256, 512), prompt=16, steps=1, seconds=0, beyond_cache=1, sparse_context=512
)


def depth_label(depth: int) -> str:
    return f"{depth // 1024}k" if depth >= 1024 else str(depth)


def seconds_for_a_gigabyte() -> float:
    command = [str(BINARY.with_name("attn-bench")), "--memory-limit", THREADS]
    return 1 / float(subprocess.check_output(command))


def op_row(kind: str, queries: int, keys: int, effort: Effort) -> list[str]:
    size = op.layer_bytes(kind, keys)
    layers = -(-effort.beyond_cache // size) if queries == 1 else 1
    command = sys.executable, "-m", "bench.llama.op", kind, queries, keys, layers, THREADS
    with Contender(OURS, *command) as ours, Contender(STOCK, *command) as stock:
        stock.seconds(0), ours.seconds(1)  # both have started
        runners = {OURS: partial(ours.seconds, 1), STOCK: partial(stock.seconds, 1)}
        limit = {"limit": seconds_for_a_gigabyte} if queries == 1 else {}
        took = take_turns(runners | limit, effort.seconds)
    return [
        kind,
        str(queries),
        depth_label(keys),
        f"{1e3 * took[STOCK]:.1f}",
        f"{1e3 * took[OURS]:.2f}",
        f"{took[STOCK] / took[OURS]:.1f}",
        f"{size / 1e9 * took['limit'] / took[OURS]:.0%}" if limit else "",
    ]


def op_alone(effort: Effort) -> str:
    header = ["Cache", "Queries", "Keys", "Stock, ms", "attnd, ms", "Ratio", "Of the read rate"]
    return table(
        header,
        [
            op_row(kind, queries, keys, effort)
            for queries in (1, effort.prompt)
            for kind in CACHE_TYPES
            for keys in effort.depths[-2:]
        ],
    )


class Subject(NamedTuple):
    label: str
    model: Path
    tokens: Path


def token_file(name: str, tokens: list[int]) -> Path:
    path = models.FOLDER / f"{name}.tokens"
    np.array(tokens, np.int32).tofile(path)
    return path


@cache
def real_subject() -> Subject:
    from transformers import AutoTokenizer

    model = models.quantised(SMOLLM2)
    tokens = AutoTokenizer.from_pretrained(SMOLLM2)(models.text()[:200_000], verbose=False)
    return Subject("SmolLM2-135M", model, token_file("text", tokens.input_ids))


def random_subject(shape: models.Shape) -> Subject:
    model = models.random_weights(shape)
    tokens = np.random.default_rng(0).integers(shape.vocabulary, size=4096).tolist()
    return Subject(f"{shape.name} shape", model, token_file(shape.name, tokens))


def driver(name: str, subject: Subject, kind: str, context: int, options: str = "") -> Contender:
    program = BUILD / ("ik/driver" if name == IK else "driver")
    settings = TYPES[kind], int(name != STOCK_NO_FLASH), THREADS, context
    return Contender(name, program, subject.model, subject.tokens, *settings, options=options)


class Rates(NamedTuple):
    """Tokens a second, by contender."""

    model: str
    kind: str
    phase: str
    depth: int
    of: dict[str, float]


def measure_model(subject: Subject, kind: str, names: list[str], effort: Effort) -> list[Rates]:
    """llama.cpp has no quantised values without flash attention."""
    names = [name for name in names if kind == "f16" or name != STOCK_NO_FLASH]
    results = []
    with ExitStack() as stack:
        context = effort.depths[-1] + 512
        drivers = {n: stack.enter_context(driver(n, subject, kind, context)) for n in names}
        for depth in effort.depths:
            for name, running in drivers.items():
                if name == STOCK_NO_FLASH:  # touches the memory of its matrix of scores
                    running.seconds(depth, effort.prompt, 1)
                running.seconds(depth, 1, 1)  # fills the cache, and warms up
            steps = effort.steps * (1 if depth else 4)
            for phase, batch, count in ("generation", 1, steps), ("prompt", effort.prompt, 1):
                turns = {n: partial(d.seconds, depth, batch, count) for n, d in drivers.items()}
                took = take_turns(turns, effort.seconds * (1 if depth else 3))  # a close race
                rates = {name: batch * count / seconds for name, seconds in took.items()}
                results.append(Rates(subject.label, kind, phase, depth, rates))
                print(results[-1], file=sys.stderr, flush=True)
    return results


def models_table(results: list[Rates], names: list[str]) -> str:
    rows = []
    for model, kind, phase, depth, of in sorted(results, key=lambda rates: rates.phase):
        rates = [f"{of[name]:.1f}" if name in of else "" for name in names]
        best = max(of[STOCK], of.get(STOCK_NO_FLASH, 0))
        ratios = [f"{of[OURS] / other:.2f}" for other in (best, of.get(IK)) if other]
        rows.append([phase.capitalize(), model, kind, depth_label(depth), *rates, *ratios])
    over = ["Over stock's best", *(["Over ik"] if IK in names else [])]
    return table(["Phase", "Model", "Cache", "Depth", *names, *over], rows)


def plot(results: list[Rates], names: list[str], path: Path) -> None:
    labels = list(dict.fromkeys(rates.model for rates in results))
    figure = Figure(figsize=(4 * len(labels), 6.5), layout="constrained")
    grid = figure.subplots(2, len(labels), squeeze=False)
    for row, phase in zip(grid, ("generation", "prompt"), strict=True):
        for axes, label in zip(row, labels, strict=True):
            for kind, style in ("f16", "o-"), ("q8_0", "s--"):
                line = [rates for rates in results if rates[:3] == (label, kind, phase)]
                for number, name in enumerate(names):
                    if name in line[0].of:
                        points = [r.depth / 1024 for r in line], [r.of[name] for r in line]
                        axes.plot(*points, style, color=f"C{number}", ms=3, label=f"{name}, {kind}")
            axes.set(title=f"{label}: {phase}", xlabel="Depth, in 1024 tokens", yscale="log")
            axes.grid(alpha=0.3, which="both")
        row[0].set_ylabel("Tokens a second")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"llama.cpp on {THREADS} cores of {cpu_kind()}, with q4_0 weights")
    figure.savefig(path, dpi=90)


def whole_models(effort: Effort, with_ik: bool, picture: Path) -> str:
    names = [OURS, STOCK, STOCK_NO_FLASH, *([IK] if with_ik else [])]
    results = [
        rates
        for subject in (real_subject(), *map(random_subject, SHAPES))
        for kind in ("f16", "q8_0")
        for rates in measure_model(subject, kind, names, effort)
    ]
    plot(results, names, picture)
    return models_table(results, names)


def xattention(effort: Effort) -> str:
    """A whole prompt of real text, since the choice of blocks depends on the data."""
    subject, context = real_subject(), effort.sparse_context
    choices = {"Dense": "{}"} | {
        f"XAttention at {share}": json.dumps({"sparse": "xattention", "sparse_threshold": share})
        for share in (0.95, 0.9)
    }
    with ExitStack() as stack:
        drivers = {
            label: stack.enter_context(driver(OURS, subject, "f16", context, options))
            for label, options in choices.items()
        }
        for running in drivers.values():
            running.seconds(0, 1, 1)
        turns = {n: partial(d.seconds, 0, 512, context // 512) for n, d in drivers.items()}
        took = take_turns(turns, effort.seconds)
    rows = []
    for label, options in choices.items():
        env = {"ATTND_GGML_OPTIONS": options}
        score, _ = models.perplexity(subject.model, context, 1, "-t", THREADS, env=env)
        speeds = f"{context / took[label]:.0f}", f"{took['Dense'] / took[label]:.2f}"
        rows.append([label, *speeds, f"{score:.3f}"])
    return table(["Attention", "Tokens a second", "Ratio", "Perplexity"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["op", "models", "xattention"], help="run one part")
    parser.add_argument("--no-ik", action="store_true", help="leave out ik_llama.cpp")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, and docs/ stays as it is")
    arguments = parser.parse_args()
    effort = SMOKE if arguments.smoke else Effort()
    picture = (BUILD if arguments.smoke else DOCS) / "llama.png"
    parts = {
        "op": partial(op_alone, effort),
        "models": partial(whole_models, effort, not arguments.no_ik, picture),
        "xattention": partial(xattention, effort),
    }
    for name, measure in parts.items():
        if arguments.only in (None, name):
            if arguments.smoke:
                print(measure(), end="\n\n", flush=True)
            else:
                publish_for_cpu("llama.md", name, measure())


if __name__ == "__main__":
    main()
