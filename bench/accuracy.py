"""What each mode costs real models in accuracy. Writes docs/accuracy.md.

Arguments pick the parts to run: modes, layers, sparse, budgets.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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

PAGE = "accuracy.md"
WINDOWS, NEW_TOKENS = 3, 40
CONTEXTS = {models.GPT2: 1024, models.subject().name: min(models.subject().context, 2048)}
ROUGES = ["rouge1", "rouge2", "rougeL"]
# The cache's dtype and the options. The models' own weights and activations stay f32.
MODES: dict[str, tuple[str, dict[str, Any]] | None] = {
    "local": None,
    "`accurate`": ("f32", {}),
    "`fast`": ("f32", {"softmax": "fast"}),
    "int16 products": ("f16", {"precision": "int16"}),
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


def run_window(model: Any, cache: Any, ids: torch.Tensor) -> Run:
    logits = model(ids[:, :-1], cache=cache).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:]).item()
    return Run(logits, loss, decode(model, cache, logits[-1].argmax(), NEW_TOKENS))


def modes(client: attnd.Client) -> None:
    rows, scorer = [], RougeScorer(ROUGES)
    progress = tqdm(total=len(CONTEXTS) * WINDOWS * len(MODES), desc="modes")
    for name, context in CONTEXTS.items():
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
                    ]
                    + [rouge[kind].fmeasure for kind in ROUGES]
                )
                progress.update()
        for mode, values in scores.items():
            pcc, agreement, loss, same, *rouges = np.mean(values, 0)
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
    ]
    publish(PAGE, "modes", table(header, rows))


def layers(client: attnd.Client) -> None:
    """The error of each kind of products alone: inputs are rounded to bf16, and outputs are f32."""
    precisions, rows = ["f32", "int16", "bf16", "int8"], []
    for name, context in CONTEXTS.items():
        worst = dict.fromkeys(precisions, 0.0)
        for call in tqdm(models.capture(name, context), desc="layers"):
            q, k, v = (x.bfloat16() for x in (call.q, call.k, call.v))
            attend = partial(client.attention, q, k, v, causal=True, verify="none")
            exact = attend(precision="f64", out_dtype="f64").output
            for precision in precisions:
                error = attend(precision=precision, out_dtype="f32").output - exact
                worst[precision] = max(worst[precision], float(error.norm() / exact.norm()))
        rows.append([name.split("/")[1], *(f"{error:.1e}" for error in worst.values())])
    publish(PAGE, "layers", table(["Worst layer's `rel_l2`", *precisions], rows))


def main() -> None:
    parts = {
        "modes": modes,
        "layers": layers,
        "sparse": sparsity.thresholds,
        "budgets": sparsity.budgets,
    }
    with Server() as server, torch.inference_mode():
        for name in sys.argv[1:] or parts:
            parts[name](attnd.Client(server.url))


if __name__ == "__main__":
    main()
