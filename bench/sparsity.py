"""XAttention's speed and accuracy against its threshold, and how far a sampled budget holds."""

from __future__ import annotations

from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from tqdm import tqdm
from transformers import AutoTokenizer

import attnd.hf
from bench import models
from bench.document import DOCS, publish, table

PAGE = "accuracy.md"
THRESHOLDS = [1, 0.99, 0.95, 0.9, 0.8]  # 1 is dense
PASS_KEYS = {0.1: "73915", 0.5: "28406", 0.9: "59172"}  # by depth in the text


class Point(NamedTuple):
    density: float
    speed: float  # attention's own, against dense
    pcc: float


def point(calls: list[attnd.Metrics], dense: list[attnd.Metrics], pcc: float) -> Point:
    density = sum(c.sparsity.blocks_computed for c in calls) / sum(
        c.sparsity.blocks_total for c in calls
    )
    return Point(
        density, sum(c.time_ms.compute for c in dense) / sum(c.time_ms.compute for c in calls), pcc
    )


def finds_pass_key(model: Any, depth: float, key: str) -> bool:
    name, context = models.subject()
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    text = models.real_tokens(name, context // 2)[0].tolist()
    cut, answer = int(depth * len(text)), tokenizer.encode(f" {key}")
    needle = tokenizer.encode(f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n")
    question = tokenizer.encode("\nWhat is the pass key? The pass key is")
    ids = torch.tensor([text[:cut] + needle + text[cut:] + question + answer[:-1]])
    return bool(
        model(ids, logits_to_keep=len(answer), use_cache=False).logits[0].argmax(-1).tolist()
        == answer
    )


def real_points(client: attnd.Client) -> tuple[list[Point], list[int]]:
    model, ids = models.load(models.subject().name), models.real_tokens(*models.subject())
    points, found = [], []
    for threshold in tqdm(THRESHOLDS, desc="XAttention on a real model"):
        calls: list[attnd.Metrics] = []
        attnd.hf.register(
            client, on_metrics=calls.append, sparse="xattention", sparse_threshold=threshold
        )
        model.set_attn_implementation("attnd")
        logits = model(ids, use_cache=False).logits
        if threshold == 1:
            dense, dense_logits = calls.copy(), logits
        points.append(point(calls, dense, models.pcc(logits, dense_logits)))
        found.append(sum(finds_pass_key(model, *each) for each in PASS_KEYS.items()))
    return points, found


def planted_tensors(tokens: int = 65536, width: int = 64) -> list[torch.Tensor]:
    """Three heads of noise, in which a query also matches nearby keys, a few fixed runs of keys, or
    the keys around one distance."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 3, tokens, width)
    topics = (
        torch.nn.functional.normalize(torch.randn(tokens // 256, width), dim=1).repeat_interleave(
            256, 0
        )
        * 9
    )
    q[0, 0] += topics
    k[0, 0] += topics
    q[0, 1] += topics[0]
    k[0, 1].view(-1, 64, width)[:: tokens // 64 // 16] += topics[0]
    q[0, 2] += topics.roll(5000, 0)
    k[0, 2] += topics
    return [q, k, v]


def planted_points(client: attnd.Client) -> list[Point]:
    tensors = planted_tensors()
    results = [
        client.attention(
            *tensors, causal=True, sparse="xattention", sparse_threshold=threshold, verify="none"
        )
        for threshold in tqdm(THRESHOLDS, desc="XAttention on planted patterns")
    ]
    return [
        point([r.metrics], [results[0].metrics], models.pcc(r.output, results[0].output))
        for r in results
    ]


def draw(curves: dict[str, list[Point]]) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for axes, (title, points) in zip(panels, curves.items(), strict=True):
        axes.plot(THRESHOLDS, [each.speed for each in points], "o-", color="#0b5cad")
        axes.set(title=title, xlabel="sparse_threshold")
        axes.set_ylabel("speed against dense", color="#0b5cad")
        right = axes.twinx()
        right.plot(THRESHOLDS, [each.pcc for each in points], "s--", color="#c2571a")
        right.set_ylabel("PCC", color="#c2571a")
    figure.savefig(DOCS / "xattention.png", dpi=110)


def thresholds(client: attnd.Client) -> None:
    def rows(points: list[Point]) -> list[list[str]]:
        return [
            [f"{t}", f"{p.density:.1%}", f"{p.speed:.2f}", f"{p.pcc:.5f}"]
            for t, p in zip(THRESHOLDS, points, strict=True)
        ]

    (real, found), planted = real_points(client), planted_points(client)
    header = ["Blocks computed", "Speed against dense"]
    real_rows = [
        [*row, f"{count} of {len(PASS_KEYS)}"] for row, count in zip(rows(real), found, strict=True)
    ]
    title = f"{models.subject().label} at {models.subject().context} tokens"
    real_table = table([f"{title}, threshold", *header, "Logits PCC", "Pass keys found"], real_rows)
    planted_table = table(["Planted at 64k, threshold", *header, "Output PCC"], rows(planted))
    publish(PAGE, "sparse", f"{real_table}\n\n{planted_table}")
    draw({f"{title} (logits)": real, "Planted patterns, 64k tokens (output)": planted})


def budgets(client: attnd.Client) -> None:
    """Sets budgets around each layer's true error, where a sample is most easily fooled."""
    subject, excesses = models.subject(), []
    for layer in tqdm(models.capture(subject.name, min(subject.context, 2048)), desc="budgets"):
        exact = client.attention(**layer.arguments(), out_dtype="f64", verify="none").output
        for threshold in (0.8, 0.95):
            sparse = layer.arguments() | {"sparse": "xattention", "sparse_threshold": threshold}
            unchecked = (
                client.attention(**sparse, verify="none").output - exact
            ).norm() / exact.norm()
            for share in (0.5, 0.7, 0.85, 0.95, 1.1):
                result = client.attention(**sparse, max_rel_l2=share * unchecked)
                if result.metrics.accuracy and result.metrics.accuracy.budget_met:
                    excesses.append(
                        float((result.output - exact).norm() / exact.norm() / (share * unchecked))
                    )
    misses = sum(excess > 1 for excess in excesses)
    text = f"Of {len(excesses)} sampled passes on {subject.label}, "
    text += f"{misses} ({misses / len(excesses):.1%})"
    text += " missed the budget on all rows."
    publish(
        PAGE, "budgets", f"{text} The largest true error was {max(excesses):.2f} times its budget."
    )
