"""What each mode costs real models in accuracy and speed. Writes docs/accuracy.md.

Arguments pick the parts to run: modes, speed, sparse, budgets.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rouge_score.rouge_scorer import RougeScorer
from tqdm import tqdm
from transformers import AutoTokenizer, DynamicCache

import attnd.hf
from bench import models, sparsity
from bench.document import publish, table
from bench.launch import Server
from bench.wire import Exchange, in_turns, timed

PAGE = "accuracy.md"
WINDOWS, NEW_TOKENS = 3, 40
ROUGES = ["rouge1", "rouge2", "rougeL"]
# The cache's dtype and the options. The models' own weights and activations stay f32.
MODES: dict[str, tuple[str, dict[str, Any]] | None] = {
    "local": None,
    "`accurate`": ("f32", {}),
    "`fast`": ("f32", {"softmax": "fast"}),
    "bf16": ("bf16", {"precision": "bf16"}),
    "int8 products": ("bf16", {"precision": "int8"}),
    "int8 products, `fast`": ("bf16", {"precision": "int8", "softmax": "fast"}),
    "int8 cache": ("int8", {}),
}


@contextmanager
def cache_for(model: Any, client: attnd.Client, mode: str) -> Iterator[Any]:
    """Switches the model to a mode, and gives it an empty cache."""
    if not (setting := MODES[mode]):
        model.set_attn_implementation("sdpa")
        yield DynamicCache(config=model.config)
        return
    attnd.hf.register(client, **setting[1])
    model.set_attn_implementation("attnd")
    with attnd.hf.RemoteCache(model, setting[0]) as cache:
        yield cache


def decode(model: Any, cache: Any, token: torch.Tensor, count: int) -> list[int]:
    tokens = []
    for _ in range(count):
        tokens.append(int(token))
        token = model(token.view(1, 1), cache=cache).logits.argmax()
    return tokens


@dataclass
class Run:
    logits: torch.Tensor
    loss: float
    continuation: list[int]
    seconds: float


def run_window(model: Any, cache: Any, ids: torch.Tensor) -> Run:
    logits = model(ids[:, :-1], cache=cache).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item()
    start = time.perf_counter()
    return Run(
        logits,
        loss,
        decode(model, cache, logits[-1].argmax(), NEW_TOKENS),
        time.perf_counter() - start,
    )


def modes(client: attnd.Client) -> None:
    rows, scorer = [], RougeScorer(ROUGES)
    contexts = {models.GPT2: 1024, models.subject().name: min(models.subject().context, 2048)}
    progress = tqdm(total=len(contexts) * WINDOWS * len(MODES), desc="modes")
    for name, context in contexts.items():
        model = models.load(name)
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        scores: dict[str, list[list[float]]] = {mode: [] for mode in MODES}
        for window in range(WINDOWS):
            ids = models.real_tokens(name, context - NEW_TOKENS, skip=window * 8 * context)
            for mode in MODES:
                with cache_for(model, client, mode) as cache:
                    run = run_window(model, cache, ids)
                if mode == "local":
                    local = run
                rouge = scorer.score(*(tokenizer.decode(r.continuation) for r in (local, run)))
                agreement = (
                    (run.logits.argmax(-1) == local.logits.argmax(-1)).double().mean().item()
                )
                scores[mode].append(
                    [
                        models.pcc(run.logits, local.logits),
                        agreement,
                        run.loss,
                        run.continuation == local.continuation,
                        run.seconds,
                    ]
                    + [rouge[kind].fmeasure for kind in ROUGES]
                )
                progress.update()
        for mode, values in scores.items():
            pcc, agreement, loss, same, seconds, *rouges = np.mean(values, 0)
            change = np.expm1(loss - np.mean(scores["local"], 0)[2])
            rows.append(
                [
                    name.split("/")[1],
                    mode,
                    f"{pcc:.7f}",
                    f"{agreement:.2%}",
                    f"{np.exp(loss):.3f} ({change:+.3%})",
                    f"{same * WINDOWS:.0f} of {WINDOWS}",
                    " / ".join(f"{each:.2f}" for each in rouges),
                    f"{NEW_TOKENS / seconds:.1f}",
                ]
            )
    header = [
        "Model",
        "Attention",
        "Logits PCC",
        "Top-1",
        "Perplexity",
        "Same tokens",
        "ROUGE-1/2/L",
        "Tokens/s",
    ]
    publish(PAGE, "modes", table(header, rows))


def client_cost_us(client: attnd.Client, convert: Any) -> float:
    """A small call through the client, less the same bytes on a bare socket."""
    tensors = {name: convert(torch.randn(1, 4, 1, 64)) for name in "qkv"}
    body = b"".join(attnd._calls.encode(tensors | {"verify": "none"}))
    bare = Exchange(int(client.url.rsplit(":")[-1]), "POST", "/v1/attention", body)
    ms = in_turns(
        {"client": timed(lambda: client.attention(**tensors, verify="none")), "bare": timed(bare)}
    )
    return 1e3 * (ms["client"] - ms["bare"])


def speed(client: attnd.Client) -> None:
    subject, rows = models.subject(), []
    model = models.load(subject.name)
    ids = models.real_tokens(subject.name, subject.context - NEW_TOKENS)
    for mode in tqdm(["local", "`accurate`", "bf16", "int8 cache"], desc="speed"):
        with cache_for(model, client, mode) as cache:
            start = time.perf_counter()
            token = model(ids, cache=cache, logits_to_keep=1).logits.argmax()
            prefill = time.perf_counter() - start
            steps = [timed(lambda: decode(model, cache, token, 1))() for _ in range(NEW_TOKENS)]  # noqa: B023
        rows.append([mode, f"{ids.shape[1] / prefill:.0f}", f"{1e3 / np.median(steps):.1f}"])
    costs = [
        client_cost_us(client, convert) for convert in (torch.Tensor.numpy, torch.Tensor.clone)
    ]
    title = f"{subject.label} at {subject.context} tokens"
    text = table([title, "Prefill, tokens/s", "Decoding, tokens/s"], rows)
    text += f"\n\nThe client's own cost for a small call is {costs[0]:.0f} µs"
    text += " with NumPy arrays,"
    text += f" and {costs[1]:.0f} µs with PyTorch tensors."
    publish(PAGE, "speed", text)


def main() -> None:
    parts = {
        "modes": modes,
        "speed": speed,
        "sparse": sparsity.thresholds,
        "budgets": sparsity.budgets,
    }
    with Server() as server, torch.inference_mode():
        for name in sys.argv[1:] or parts:
            parts[name](attnd.Client(server.url))


if __name__ == "__main__":
    main()
