"""A call's tensors, split and joined by head. They are NumPy's or PyTorch's throughout."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnd._calls import copy_out, split
from attnd._tensors import as_array, torch_of
from attnd.cluster._layout import invalid
from attnd.results import Metrics, Result

Arguments = dict[str, Any]


def join(tensors: list[Any], axis: int) -> Any:
    if len(tensors) == 1 or tensors[0] is None:
        return tensors[0]
    return (torch_of(tensors[0]) or np).concatenate(tensors, axis)


def _on_cpu(name: str, value: Any) -> Any:
    """A copy from a device must be made on the caller's thread, whose stream has the data."""
    return value.detach().cpu() if torch_of(value) else as_array(name, value)[1]


class Call:
    """Checks what splitting relies on, and leaves the rest to the servers."""

    def __init__(self, arguments: Arguments, cached: bool) -> None:
        arguments = dict(arguments)
        self._out, self._cached = arguments.pop("out", None), cached
        self._device = arguments["q"].device if torch_of(arguments.get("q")) else None
        tensors, options = split(arguments, cached)
        self.arguments = {name: value for name, value in options.items() if value is not None}
        self.arguments |= {name: _on_cpu(name, value) for name, value in tensors.items()}
        self.layout = self.arguments.get("layout", "bhld")
        if self.layout not in ("bhld", "blhd"):
            raise invalid("layout", f"is {self.layout!r}, but must be bhld or blhd")
        self._rank = self.arguments["q"].ndim if "q" in tensors else 0
        for name in tensors.keys() & {"q", "k", "v"}:
            tensor, rank = self.arguments[name], 3 if self.offsets_of(name) else 4
            if not (rank if self.offsets_of(name) else 2) <= tensor.ndim <= rank or (
                0 in tensor.shape
            ):
                raise invalid(name, f"has shape {[*tensor.shape]}, which attention cannot take")
            self.arguments[name] = tensor[(None,) * (rank - tensor.ndim)]

    def __contains__(self, name: str) -> bool:
        return name in self.arguments

    def offsets_of(self, name: str) -> str | None:
        """The name of the offsets that pack q, k or v, if any do."""
        if name != "q" and "cu_seqlens_k" in self:
            return "cu_seqlens_k"
        return "cu_seqlens_q" if "cu_seqlens_q" in self and (name == "q" or self._cached) else None

    def _head_axis(self, name: str) -> int:
        return -2 if self.layout == "blhd" or self.offsets_of(name) else -3

    def heads(self, name: str) -> int:
        return int(self.arguments[name].shape[self._head_axis(name)])

    def integers(self, name: str, default: list[int]) -> list[int]:
        """A tensor with as many entries as its default."""
        if name not in self:
            return default
        values = self.arguments[name].tolist()
        if np.shape(values) != (len(default),) or not all(type(each) is int for each in values):
            raise invalid(name, f"must be a list of {len(default)} integers")
        return list(values)

    def integer(self, name: str, default: int, least: int = 0) -> int:
        value = self.arguments.get(name, default)
        if not isinstance(value, int) or value < least:
            raise invalid(name, f"is {value!r}, but must be a whole number, {least} or more")
        return value

    def lengths(self, name: str) -> list[int]:
        """Each sequence's rows in q, k or v."""
        tensor, field = self.arguments[name], "q_lens" if name == "q" else "kv_lens"
        if packed := self.offsets_of(name):
            offsets = self.integers(packed, [0] * max([2, *self.arguments[packed].shape]))
            lengths: list[int] = np.diff(offsets).tolist()
            if offsets[0] or min(lengths) < 0 or offsets[-1] != len(tensor):
                raise invalid(packed, f"must rise from 0 to {len(tensor)}, the length of {name}")
            if field in self:
                raise invalid(field, f"cannot be given together with {packed}")
            return lengths
        rows = tensor.shape[1 if self.layout == "blhd" else 2]
        lengths = self.integers(field, [rows] * len(tensor))
        if not 0 <= min(lengths) <= max(lengths) <= rows:
            raise invalid(field, f"must be from 0 to {rows}, the length of {name}")
        return lengths

    def check_heads(self, kv_heads: int) -> None:
        for name in "kv":
            if name in self and self.heads(name) != kv_heads:
                raise invalid(name, f"has {self.heads(name)} heads, but must have {kv_heads}")
        heads = self.heads("q") if "q" in self else 0
        if heads % kv_heads:
            raise invalid("q", f"has {heads} heads, which is no multiple of the keys' {kv_heads}")
        for name in "sinks", "alibi_slopes":
            if heads and name in self and tuple(self.arguments[name].shape) != (heads,):
                raise invalid(name, f"must have one entry for each of q's {heads} heads")
        for name in "mask", "block_mask":
            if (
                heads
                and name in self
                and self.arguments[name].shape[-3:-2] not in ((), (1,), (heads,))
            ):
                raise invalid(name, f"must have 1 or {heads} heads")

    def for_group(self, group: int, groups: int) -> Arguments:
        """The arguments for one share of the heads."""
        axes = {name: self._head_axis(name) for name in "qkv"}
        axes |= {"mask": -3, "block_mask": -3, "sinks": -1, "alibi_slopes": -1}
        arguments = dict(self.arguments)
        for name in axes.keys() & arguments.keys():
            tensor, axis = arguments[name], axes[name]
            if tensor.ndim >= -axis and tensor.shape[axis] > 1:
                count = tensor.shape[axis] // groups
                share = slice(group * count, (group + 1) * count)
                arguments[name] = tensor[(..., share, *[slice(None)] * (-1 - axis))]
        return arguments

    def result(self, groups: list[Result[Any]], metrics: Metrics) -> Result[Any]:
        """Joins the groups' results, in the form that the caller's q has."""
        if "q" not in self:
            return Result(None, metrics)
        output = join([each.output for each in groups], self._head_axis("q"))
        tensors = [
            output.reshape(output.shape[-self._rank :]),
            join([each.lse for each in groups], -2),
            join([each.block_mask for each in groups], -3),
        ]
        if self._device:
            tensors = [None if each is None else each.to(self._device) for each in tensors]
        output = tensors[0] if self._out is None else copy_out(tensors[0], self._out)
        return Result(output, metrics, *tensors[1:])
