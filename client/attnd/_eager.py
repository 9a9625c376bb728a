"""Recognises attention that is spelt out: a product, a scale and masks, a softmax, a product."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_PRODUCTS = {"matmul", "bmm"}
_KEEPING = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous", "clone", "detach"}
_KEEPING |= {"view", "reshape"}


@dataclass(frozen=True)
class Scores:
    """A tensor that is gain * tanh(scale * q @ k) + mask, or without the tanh."""

    q: torch.Tensor
    k: torch.Tensor  # [..., channels, keys]
    scale: float = 1.0
    gain: float | None = None  # None before a tanh
    mask: torch.Tensor | None = None
    weights: bool = False  # it is the softmax of that

    def times(self, factor: float) -> Scores:
        mask = None if self.mask is None else self.mask * factor
        if self.gain is None:
            return replace(self, scale=self.scale * factor, mask=mask)
        return replace(self, gain=self.gain * factor, mask=mask)

    def plus(self, term: torch.Tensor) -> Scores:
        return replace(self, mask=term.float() + (0 if self.mask is None else self.mask))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, torch.Tensor) and value.numel() == 1
    )


def _hidden(where: torch.Tensor, value: Any) -> torch.Tensor | None:
    """Only a very low value hides, as adding it would."""
    return torch.where(where, float(value), 0.0) if _is_number(value) and value <= -1e4 else None


class Tracer:
    """Follows each product through the operations that keep it a form of scores."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def _of(self, value: Any) -> Scores | None:
        return self._known.get(value) if isinstance(value, torch.Tensor) else None

    def see(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> tuple[Scores, torch.Tensor] | None:
        """Gives the weights and v if `result` is the output of attention."""
        if not isinstance(result, torch.Tensor) or result.ndim < 3 or not args:
            return None
        name, first = getattr(func, "__name__", "").strip("_"), self._of(args[0])
        if name in _PRODUCTS and first and first.weights:
            return self._flat(first, result), args[1]
        made = self._follow(name, args, kwargs, result)
        if made:
            self._known[result] = made
        else:
            self._known.pop(result, None)  # an operation in place has made it something else
        return None

    def _follow(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: torch.Tensor
    ) -> Scores | None:
        if name in _PRODUCTS and len(args) == 2 and min(args[0].ndim, args[1].ndim) > 2:
            return Scores(*args)
        if name == "baddbmm":
            q, k = [*args[1:], *(kwargs[key] for key in ("batch1", "batch2") if key in kwargs)]
            made, beta = Scores(q, k, float(kwargs.get("alpha", 1))), kwargs.get("beta", 1)
            return made.plus(args[0] * beta) if beta else made
        if name == "where" and len(args) == 3 and (kept := self._of(args[1])):
            term = _hidden(~args[0], args[2])
            return None if term is None else kept.plus(term)
        if name in ("add", "mul") and len(args) == 2 and not self._of(args[0]):
            args = args[::-1]
        scores = self._of(args[0])
        if not scores or args[0].shape[-2:] != result.shape[-2:]:
            return None
        if name in _KEEPING or (name == "dropout" and result is args[0]):
            if scores.mask is None or args[0].shape == result.shape:
                return scores
            return replace(scores, mask=scores.mask.expand_as(args[0]).reshape_as(result))
        if scores.weights:
            return None
        other = args[1] if len(args) > 1 else kwargs.get("dim")
        if name == "softmax" and other in (-1, result.ndim - 1):
            return replace(scores, weights=True)
        if name in ("mul", "imul", "rmul", "div", "idiv", "truediv", "itruediv") and _is_number(
            other
        ):
            return scores.times(float(other) ** (1 if "mul" in name else -1))  # type: ignore[arg-type]
        if name in ("add", "iadd") and isinstance(other, torch.Tensor) and not kwargs:
            return scores.plus(other)
        if name == "tanh" and scores.gain is None and scores.mask is None:
            return replace(scores, gain=1.0)
        term = _hidden(*args[1:]) if name == "masked_fill" and len(args) == 3 else None
        return None if term is None else scores.plus(term)

    @staticmethod
    def _flat(scores: Scores, output: torch.Tensor) -> Scores:
        """With the output's leading axes, which a view may have changed since the product."""
        leading = torch.broadcast_shapes(scores.q.shape[:-2], scores.k.shape[:-2])
        q, k = (
            each.expand(*leading, -1, -1).reshape(*output.shape[:-2], *each.shape[-2:])
            for each in (scores.q, scores.k)
        )
        return replace(scores, q=q, k=k)
