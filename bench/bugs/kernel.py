"""A correct tiled kernel, of which each bug overrides a step, and makers of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Arguments = dict[str, Any]
Inputs = Callable[[np.random.Generator], Arguments]

BF16 = np.dtype(ml_dtypes.bfloat16)
LOG2E = 1.4426950408889634


def rounded(x: Array, dtype: DTypeLike) -> Array:
    return x.astype(dtype).astype(np.float32)


@dataclass(frozen=True)
class Call:
    """The arguments of POST /v1/attention."""

    q: Array
    k: Array
    v: Array
    mask: Array | None = None
    q_lens: Array | None = None
    kv_lens: Array | None = None
    sinks: Array | None = None
    alibi_slopes: Array | None = None
    cu_seqlens_q: Array | None = None
    cu_seqlens_k: Array | None = None
    block_table: Array | None = None
    layout: str = "bhld"
    scale: float | None = None
    causal: bool = False
    align: str = "none"
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0


class State(NamedTuple):
    """An online softmax over some of the keys."""

    top: Array  # [Lq, 1]
    total: Array  # [Lq, 1]
    acc: Array  # [Lq, Dv]


class Kernel:
    """Online softmax in f32, for one sequence `b` and one query head `h` at a time."""

    tile = 64
    split = 1 << 30

    call: Call
    b: int
    h: int
    heads: int
    group: int
    q_len: int
    kv_len: int

    def __call__(self, **arguments: Any) -> Array:
        c = self.call = Call(**arguments)
        output = np.zeros((*c.q.shape[:-1], c.v.shape[-1]), c.q.dtype)
        self.heads = len(self.sequence(c.q, c.cu_seqlens_q, 0))
        self.group = self.heads // len(self.sequence(c.k, c.cu_seqlens_k, 0))
        with np.errstate(all="ignore"):
            for b in range(len(c.q) if c.cu_seqlens_q is None else len(c.cu_seqlens_q) - 1):
                self.b = b
                self.q_len, self.kv_len = self.lengths()
                for h in range(self.heads):
                    self.h = h
                    self.sequence(output, c.cu_seqlens_q, b)[h, : self.q_len] = self.attend()
        return output

    def sequence(self, x: Array, offsets: Array | None, b: int) -> Array:
        """A view of one sequence or page, as [H, L, D]."""
        if offsets is not None:
            return x[offsets[b] : offsets[b + 1]].swapaxes(0, 1)
        view: Array = x[b]
        return view.swapaxes(0, 1) if self.call.layout == "blhd" else view

    def lengths(self) -> tuple[int, int]:
        def length(x: Array, offsets: Array | None, lens: Array | None) -> int:
            return int(self.sequence(x, offsets, self.b).shape[1] if lens is None else lens[self.b])

        c = self.call
        return length(c.q, c.cu_seqlens_q, c.q_lens), length(c.k, c.cu_seqlens_k, c.kv_lens)

    def load_q(self) -> Array:
        q = self.sequence(self.call.q, self.call.cu_seqlens_q, self.b)
        return q[self.h, : self.q_len].astype(np.float32)

    def load(self, x: Array, keys: Array) -> Array:
        """Rows of k or of v, as [keys, D]."""
        c, head = self.call, self.h // self.group
        if c.block_table is None:
            rows: Array = self.sequence(x, c.cu_seqlens_k, self.b)[head, keys]
        else:
            pool = x.swapaxes(1, 2) if c.layout == "blhd" else x
            page, slot = np.divmod(keys, pool.shape[2])
            rows = pool[c.block_table[self.b, page], head, slot]
        return rows.astype(np.float32)

    def load_mask(self, keys: Array) -> Array:
        """The mask as a term of the logits, [Lq or 1, keys]."""
        mask = self.call.mask
        if mask is None:
            return np.zeros((1, len(keys)), np.float32)
        mask = mask[(np.newaxis,) * (4 - mask.ndim)]
        part: Array = mask[self.b % mask.shape[0], self.h % mask.shape[1], : self.q_len][:, keys]
        return (np.where(part, 0, -np.inf) if part.dtype == bool else part).astype(np.float32)

    def positions(self) -> Array:
        offset = self.kv_len - self.q_len if self.call.align == "bottom_right" else 0
        return np.arange(self.q_len)[:, None] + offset

    def visible(self, keys: Array) -> Array:
        c, ahead = self.call, keys - self.positions()
        seen: Array = np.broadcast_to(keys < self.kv_len, ahead.shape)
        if c.causal:
            seen = seen & (ahead <= 0)
        if c.window_left >= 0:
            seen = seen & (ahead >= -c.window_left)
        if c.window_right >= 0:
            seen = seen & (ahead <= c.window_right)
        return seen

    def scale(self) -> float:
        return float(self.call.q.shape[-1] ** -0.5) if self.call.scale is None else self.call.scale

    def product(self, q: Array, k: Array) -> Array:
        scaled: Array = q @ k.T * self.scale()
        return scaled

    def cap(self, s: Array) -> Array:
        limit = self.call.softcap
        return limit * np.tanh(s / limit) if limit else s

    def bias(self, keys: Array) -> Array:
        bias = self.load_mask(keys)
        if self.call.alibi_slopes is not None:
            bias = bias - self.call.alibi_slopes[self.h] * np.abs(keys - self.positions())
        return bias.astype(np.float32)

    def scores(self, q: Array, keys: Array) -> Array:
        s = self.cap(self.product(q, self.load(self.call.k, keys))) + self.bias(keys)
        return np.where(self.visible(keys), s, -np.inf)

    def parts(self) -> list[range]:
        starts = range(0, max(self.kv_len, 1), self.split)
        return [range(start, min(start + self.split, self.kv_len)) for start in starts]

    def tiles(self, part: range) -> list[Array]:
        return [np.arange(start, min(start + self.tile, part.stop)) for start in part[:: self.tile]]

    def start(self) -> State:
        column = np.zeros((self.q_len, 1), np.float32)
        acc = np.zeros((self.q_len, self.call.v.shape[-1]), np.float32)
        return State(column - np.inf, column, acc)

    def exp(self, x: Array, top: Array) -> Array:
        # A row that has seen no key would give -inf - -inf.
        weights: Array = np.exp(x - np.where(top == -np.inf, 0, top))
        return weights

    def weigh(self, p: Array, v: Array) -> Array:
        weighed: Array = rounded(p, self.call.q.dtype) @ v
        return weighed

    def step(self, state: State, s: Array, v: Array) -> State:
        top = np.maximum(state.top, s.max(1, keepdims=True))
        p, keep = self.exp(s, top), self.exp(state.top, top)
        total = state.total * keep + p.sum(1, keepdims=True)
        return State(top, total, state.acc * keep + self.weigh(p, v))

    def run(self, part: range) -> State:
        q, state = self.load_q(), self.start()
        for keys in self.tiles(part):
            state = self.step(state, self.scores(q, keys), self.load(self.call.v, keys))
        return state

    def sink(self) -> list[State]:
        """The head's sink, if any, as a part with one key whose value is zero."""
        if self.call.sinks is None:
            return []
        _, zeros, acc = self.start()
        return [State(zeros + float(self.call.sinks[self.h]), zeros + 1, acc)]

    def merge(self, states: list[State]) -> State:
        tops, totals, accs = (np.stack(field) for field in zip(*states, strict=True))
        keep = self.exp(tops, tops.max(0))
        return State(tops.max(0), (totals * keep).sum(0), (accs * keep).sum(0))

    def finish(self, state: State) -> Array:
        return np.where(state.total == 0, 0, state.acc / state.total)

    def attend(self) -> Array:
        return self.finish(self.merge([self.run(part) for part in self.parts()] + self.sink()))


@dataclass(frozen=True)
class Bug:
    """A faulty kernel and inputs that show its fault. The control is `Kernel` on the same."""

    name: str
    families: tuple[str, ...]
    source: str | None
    inputs: Inputs
    kernel: type[Kernel]


def normal(
    queries: int,
    keys: int,
    *,
    batch: int = 1,
    heads: tuple[int, int] = (4, 4),
    d: int = 64,
    dtype: DTypeLike = BF16,
    gain: float = 1.0,
    **options: Any,
) -> Inputs:
    """Normal q, k and v, with `heads` as (Hq, Hkv) and q multiplied by `gain`."""
    if queries != keys and options.get("causal"):
        options.setdefault("align", "bottom_right")

    def make(rng: np.random.Generator) -> Arguments:
        q = gain * rng.standard_normal((batch, heads[0], queries, d), np.float32)
        k, v = rng.standard_normal((2, batch, heads[1], keys, d), np.float32)
        return {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype), **options}

    return make


def paged(inputs: Inputs, kv_lens: Sequence[int], page: int = 16) -> Inputs:
    """The same tensors, with k and v in a shuffled pool of pages."""

    def make(rng: np.random.Generator) -> Arguments:
        a = inputs(rng)
        batch, heads, keys, _ = a["k"].shape
        order = rng.permutation(batch * keys // page)
        for name in "kv":
            pages = a[name].reshape(batch, heads, keys // page, page, -1).swapaxes(1, 2)
            a[name] = pages.reshape(len(order), heads, page, -1)[np.argsort(order)]
        return a | {"block_table": order.reshape(batch, -1), "kv_lens": np.array(kv_lens)}

    return make


def packed(inputs: Inputs, q_lens: Sequence[int], kv_lens: Sequence[int]) -> Inputs:
    """The tensors of a batch of one, cut into sequences."""

    def make(rng: np.random.Generator) -> Arguments:
        a = inputs(rng)
        a |= {name: a[name][0].swapaxes(0, 1).copy() for name in "qkv"}
        return a | {
            "cu_seqlens_q": np.cumsum([0, *q_lens]),
            "cu_seqlens_k": np.cumsum([0, *kv_lens]),
        }

    return make
