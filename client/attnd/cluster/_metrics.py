"""The servers' metrics as one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from attnd.results import Accuracy, Metrics, Quantisation, Sparsity, Throughput, Times


def _fold(kind: Any, records: list[Any], default: Callable[[Any], Any], **how: Any) -> Any:
    """Each field over all records that have it."""
    if not (records := [each for each in records if each]):
        return None
    values = {}
    for field in fields(kind):
        found = [value for each in records if (value := getattr(each, field.name)) is not None]
        values[field.name] = how.get(field.name, default)(found) if found else None
    return kind(**values)


def combine(servers: list[list[Metrics]]) -> Metrics:
    """Takes each server's calls. Counts add up, and times and errors are the worst server's."""

    def rate(name: str, calls: list[Metrics]) -> float:
        work = sum(getattr(each.throughput, name) * each.time_ms.compute for each in calls)
        return float(work / times.compute) if times.compute else 0

    calls = [call for server in servers for call in server]
    times = _fold(Times, [_fold(Times, [c.time_ms for c in each], sum) for each in servers], max)
    busiest = max(calls, key=lambda each: each.sparsity.keys_total)
    worst = {"pcc": min, "rel_l2": max, "max_abs": max, "budget_met": all, "retries": max}
    return replace(
        busiest,
        threads=sum(server[0].threads for server in servers),
        time_ms=times,
        throughput=Throughput(
            rate("tokens_per_s", servers[0]), rate("gflops", calls), rate("kv_gb_per_s", calls)
        ),
        sparsity=_fold(Sparsity, [each.sparsity for each in calls], sum, method=_method),
        rows_redone=sum(each.rows_redone for each in calls),
        accuracy=_fold(Accuracy, [each.accuracy for each in calls], sum, **worst),
        quantisation=_fold(Quantisation, [each.quantisation for each in calls], max),
    )


def _method(methods: list[str]) -> str:
    return next((each for each in methods if each != "none"), "none")


def label_by_server(texts: list[str]) -> str:
    """Prometheus texts as one, in which each sample has its server's number as a label."""
    families: dict[str, dict[str, None]] = {}  # each one's lines, which must stay together
    for server, text in enumerate(texts):
        family = ""
        for line in filter(None, text.split("\n")):
            if line.startswith("#"):
                family = line.split()[2]
            else:
                name, brace, rest = line.partition("{" if "{" in line else " ")
                labels = f'{{server="{server}"' + ("," if brace == "{" else "} ")
                suffix = name.removeprefix(family)
                family = family if suffix in ("_bucket", "_sum", "_count") else name
                line = name + labels + rest
            families.setdefault(family, {})[line] = None
    return "".join(
        f"{line}\n" for lines in families.values() for line in sorted(lines, key=_is_sample)
    )


def _is_sample(line: str) -> bool:
    return not line.startswith("#")
