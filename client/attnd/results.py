"""What an attention call returns. docs/api.md defines each metric."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Generic, TypeVar

Tensor = TypeVar("Tensor")  # a NumPy array or a PyTorch tensor
Record = TypeVar("Record")


@cache
def _field_names(kind: Any) -> frozenset[str]:
    return frozenset(field.name for field in fields(kind))


def record(kind: type[Record], values: dict[str, Any]) -> Record:
    """Builds a dataclass from JSON, leaving out what only a newer server knows."""
    known = _field_names(kind)  # type: ignore[arg-type]
    if not values.keys() <= known:
        values = {name: values[name] for name in known & values.keys()}
    return kind(**values)


@dataclass(slots=True)
class Times:
    parse: float
    queue: float
    compute: float
    select: float
    verify: float


@dataclass(slots=True)
class Throughput:
    tokens_per_s: float
    gflops: float
    kv_gb_per_s: float


@dataclass(slots=True)
class Sparsity:
    method: str
    blocks_total: int
    blocks_computed: int
    keys_total: int
    keys_computed: int


@dataclass(slots=True)
class Quantisation:
    k_rel_l2: float
    v_rel_l2: float


@dataclass(slots=True)
class Accuracy:
    rows_checked: int
    rows_total: int
    pcc: float | None
    rel_l2: float
    max_abs: float
    nonfinite: int
    budget_met: bool
    retries: int

    def __post_init__(self) -> None:  # either may have come as "Infinity"
        self.rel_l2, self.max_abs = float(self.rel_l2), float(self.max_abs)


@dataclass(slots=True)
class Metrics:
    backend: str
    precision: str
    softmax: str
    threads: int
    time_ms: Times
    throughput: Throughput
    sparsity: Sparsity
    rows_redone: int
    kernel: str
    accuracy: Accuracy | None = None
    quantisation: Quantisation | None = None

    @staticmethod
    def parse(values: dict[str, Any]) -> Metrics:
        for name, kind in _GROUPS:
            if name in values:
                values[name] = record(kind, values[name])
        return record(Metrics, values)


_GROUPS = (
    ("time_ms", Times),
    ("throughput", Throughput),
    ("sparsity", Sparsity),
    ("accuracy", Accuracy),
    ("quantisation", Quantisation),
)


@dataclass(slots=True)
class Result(Generic[Tensor]):
    output: Tensor
    metrics: Metrics
    lse: Tensor | None = None
    block_mask: Tensor | None = None
