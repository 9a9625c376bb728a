"""Tensors that are computed only if a model looks at them.

Most models pass their mask and their cached keys straight to attention, where a description serves
better than the numbers. Any other model gets just what eager attention would have given it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_CONVERSIONS = (torch.ops.aten.to, torch.ops.aten.type_as, torch.ops.aten.contiguous)


class Deferred(torch.Tensor):
    """Has a shape, a dtype and a device. Any operation on it works on `value()` instead."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    description: Any
    _compute: Callable[[], torch.Tensor]
    _value: torch.Tensor | None

    @staticmethod
    def __new__(
        cls: type[Deferred],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
        description: object,
        compute: Callable[[], torch.Tensor],
    ) -> Deferred:
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device(device)
        )
        self.description, self._compute, self._value = description, compute, None
        return self

    def __init__(self, *_: object) -> None:
        pass

    def value(self) -> torch.Tensor:
        if self._value is None:
            self.description = None  # the model may change the value in place
            self._value = self._compute()
        return self._value

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.overloadpacket in _CONVERSIONS:  # which often change nothing
            return func.decompose(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return func(*args, **kwargs)


def description_of(tensor: object) -> Any:
    """What a deferred tensor stands for, if nothing has touched it. Otherwise None."""
    return tensor.description if isinstance(tensor, Deferred) else None


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.value() if isinstance(tensor, Deferred) else tensor
