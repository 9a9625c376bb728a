"""Decoding by reading fewer bytes: the sketch, and quantised caches. Writes the manual.

Arguments pick the parts to run: speed, accuracy. `tune` prints the accuracy on the text on which
the defaults were chosen, and writes nothing.
"""

from __future__ import annotations

import copy
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from tqdm import tqdm
from transformers import AutoTokenizer, DynamicCache

import attnd.capture
import attnd.hf
from bench import models
from bench.document import DOCS, cpu_kind, publish, publish_for_cpu, table
from bench.launch import Server
from bench.steps import Layer, Steps, planted
from bench.wire import in_turns

THREADS = os.environ.get("ATTND_THREADS", "2")
STEPS, NEEDLE_TOKENS = 96, 2048
PASS_KEYS = {0.1: "73915", 0.3: "60284", 0.5: "28406", 0.7: "41937", 0.9: "59172"}  # by depth


class Mode(NamedTuple):
    dtype: str
    min_weight: float | None = None
    precision: str = "auto"

    @property
    def label(self) -> str:
        sketch = f", sketch at {self.min_weight:g}" if self.min_weight else ""
        products = f", {self.precision} products" if self.precision != "auto" else ""
        return self.dtype + sketch + products

    @property
    def options(self) -> dict[str, Any]:
        sketch = {"sparse": "sketch", "sparse_min_weight": self.min_weight}
        return {"precision": self.precision} | (sketch if self.min_weight else {})


DENSE, SKETCH = Mode("bf16"), Mode("bf16", 3e-4)
QUANTISED = [Mode("int8"), Mode("int4"), Mode("int4", precision="int8"), Mode("int4", 3e-4)]
MODES = [DENSE, Mode("bf16", 5e-5), SKETCH, Mode("bf16", 1e-3), *QUANTISED]


def real_layers(ids: torch.Tensor) -> list[Layer]:
    with attnd.capture.record() as calls:
        models.load(models.subject().name).base_model(ids, use_cache=False)
    group = getattr(models.load(models.subject().name).config, "num_key_value_heads", 0)
    stride = [call.k.shape[1] // (group or call.k.shape[1]) for call in calls.values()]
    return [
        Layer(
            call.q[:, :, -1:].bfloat16(), call.k[:, ::step].bfloat16(), call.v[:, ::step].bfloat16()
        )
        for call, step in zip(calls.values(), stride, strict=True)
    ]


@contextmanager
def caches_for(
    client: attnd.Client, layers: list[Layer], modes: list[Mode], batch: int
) -> Iterator[dict[Mode, Steps]]:
    sketched = {mode.dtype for mode in modes if mode.min_weight}
    made = {
        dtype: Steps(client, dtype, layers, batch, dtype=dtype, sketch=dtype in sketched)
        for dtype in dict.fromkeys(mode.dtype for mode in modes)
    }
    yield {mode: made[mode.dtype] for mode in modes}
    for steps in made.values():
        steps.cache.delete()


def race(caches: dict[Mode, Steps]) -> dict[Mode, float]:
    return in_turns({mode: partial(steps.ms, **mode.options) for mode, steps in caches.items()}, 7)


def speed(client: attnd.Client) -> None:
    modes, rows = [DENSE, SKETCH, *QUANTISED], []
    for name, tokens, peak in ("Peaked", 32768, 7), ("Peaked", 131072, 7), ("Flat", 32768, 0):
        with caches_for(client, [planted(tokens, peak)], modes, 1) as caches:
            ms, share = race(caches), caches[SKETCH].share_read(**SKETCH.options)
        ratios = [f"{ms[DENSE] / ms[mode]:.2f}" for mode in modes[1:]]
        rows.append([f"{name}, {tokens // 1024}k", f"{ms[DENSE]:.1f}", f"{share:.1%}", *ratios])
    header = ["Heads", "Dense bf16, ms", "Keys read", "Sketch", "int8", "int4"]
    header += ["int4 with int8 products", "int4 with sketch"]
    publish_for_cpu("performance.md", "reading", table(header, rows))


def held_out_tokens(count: int) -> torch.Tensor:
    """Python source with long comments, on which no default was chosen."""
    import argparse
    import difflib

    tokenizer: Any = AutoTokenizer.from_pretrained(models.subject().name)
    text = inspect.getsource(difflib) + inspect.getsource(argparse)
    return torch.as_tensor(tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :count])


def forced(model: Any, cache: Any, ids: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(token, cache=cache).logits[0] for token in ids.split(1, 1)])


def runs_of(
    client: attnd.Client, model: Any, ids: torch.Tensor, steps: int
) -> Iterator[tuple[Mode | None, torch.Tensor, list[attnd.Metrics]]]:
    """The logits of the last tokens, which run one by one. The model's own come first."""
    model.set_attn_implementation("sdpa")
    yield (
        None,
        model(ids, cache=DynamicCache(config=model.config), logits_to_keep=steps).logits[0],
        [],
    )
    attnd.hf.register(client)
    model.set_attn_implementation("attnd")
    for dtype in dict.fromkeys(mode.dtype for mode in MODES):
        attnd.hf.register(client)
        with attnd.hf.RemoteCache(model, dtype, sketch=True) as prompt:
            model(ids[:, :-steps], cache=prompt, logits_to_keep=1)
            for mode in (each for each in MODES if each.dtype == dtype):
                calls: list[attnd.Metrics] = []
                attnd.hf.register(
                    client,
                    on_metrics=calls.append,
                    sparse_min_weight=mode.min_weight or 0,
                    precision=mode.precision,
                )
                with copy.deepcopy(prompt) as cache:
                    yield mode, forced(model, cache, ids[:, -steps:]), calls


def pass_keys(client: attnd.Client, model: Any) -> dict[Mode | None, int]:
    name, context = models.subject()
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    text = held_out_tokens(min(context - 64, NEEDLE_TOKENS))[0].tolist()
    found = dict.fromkeys([None, *MODES], 0)
    for depth, key in tqdm(PASS_KEYS.items(), desc="pass keys"):
        cut, answer = int(depth * len(text)), tokenizer.encode(f" {key}")
        needle = tokenizer.encode(f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n")
        question = tokenizer.encode("\nWhat is the pass key? The pass key is")
        ids = torch.tensor([text[:cut] + needle + text[cut:] + question + answer[:-1]])
        for mode, logits, _ in runs_of(client, model, ids, len(answer)):
            found[mode] += logits.argmax(-1).tolist() == answer
    return found


def scores(
    client: attnd.Client, model: Any, ids: torch.Tensor
) -> dict[Mode, tuple[float, float, float]]:
    """The share of keys read, the logits' PCC, and the KL divergence."""
    results = {}
    for mode, logits, calls in tqdm(
        runs_of(client, model, ids, STEPS), desc="logits", total=len(MODES) + 1
    ):
        if mode is None:
            local = logits
            continue
        share = sum(c.sparsity.keys_computed for c in calls) / sum(
            c.sparsity.keys_total for c in calls
        )
        kl = torch.nn.functional.kl_div(
            logits.log_softmax(-1), local.log_softmax(-1), log_target=True, reduction="batchmean"
        )
        results[mode] = share, models.pcc(logits, local), float(kl)
    return results


def plot(
    speeds: dict[Mode, float], results: dict[Mode, tuple[float, float, float]], title: str
) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for dtype in dict.fromkeys(mode.dtype for mode in MODES):
        modes = [mode for mode in MODES if mode.dtype == dtype]
        axes.plot([speeds[m] for m in modes], [results[m][2] for m in modes], "o-", label=dtype)
        for mode in modes:
            dense = "dense" if mode.precision == "auto" else f"{mode.precision} products"
            text = f"{mode.min_weight:g}" if mode.min_weight else dense
            axes.annotate(
                text, (speeds[mode], results[mode][2]), (4, -10), textcoords="offset points", size=8
            )
    axes.set(
        xlabel="Attention's speed against dense bf16",
        ylabel="KL divergence of the next token",
        yscale="log",
        title=title,
    )
    axes.margins(0.12)
    axes.legend()
    figure.savefig(DOCS / "reading.png", dpi=100)


def accuracy(client: attnd.Client) -> None:
    subject = models.subject()
    model, ids = models.load(subject.name), held_out_tokens(subject.context)
    results, found = scores(client, model, ids), pass_keys(client, model)
    with caches_for(client, real_layers(ids), MODES, 4) as caches:
        ms = race(caches)
    speeds = {mode: ms[DENSE] / ms[mode] for mode in MODES}
    rows = [
        [
            mode.label,
            f"{share:.1%}",
            f"{speeds[mode]:.2f}",
            f"{pcc:.5f}",
            f"{kl:.5f}",
            str(found[mode]),
        ]
        for mode, (share, pcc, kl) in results.items()
    ]
    title = f"{subject.label} at {subject.context} tokens, on {cpu_kind()}"
    text = table(["Cache", "Keys read", "Speed", "Logits PCC", "KL", "Pass keys"], rows)
    text += f"\n\nThis is {title}."
    text += f" The model's own attention finds {found[None]} of {len(PASS_KEYS)} pass keys."
    publish("accuracy.md", "reading", text)
    plot(speeds, results, title)


def tune(client: attnd.Client) -> None:
    model = models.load(models.subject().name)
    for mode, values in scores(client, model, models.real_tokens(*models.subject())).items():
        print(mode.label, *(f"{value:.5f}" for value in values))


def main() -> None:
    parts = {"speed": speed, "accuracy": accuracy, "tune": tune}
    with Server(f"--threads={THREADS}", "--idle-timeout-s=3600") as server, torch.inference_mode():
        for name in sys.argv[1:] or ["speed", "accuracy"]:
            parts[name](attnd.Client(server.url))


if __name__ == "__main__":
    main()
