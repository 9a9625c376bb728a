"""Catches the calls of PyTorch's scaled_dot_product_attention."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

SDPA = torch.nn.functional.scaled_dot_product_attention


class Interceptor(TorchFunctionMode):
    def attend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise NotImplementedError

    def other(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is SDPA:
            return self.attend(*args, **(kwargs or {}))
        if func is not torch.nn.functional.multi_head_attention_forward:
            return self.other(func, args, kwargs or {})
        # This mode is off within the functions that it sees, and that one calls attention itself.
        # So a copy of it gets other globals, which no other thread sees.
        names = func.__globals__ | {"scaled_dot_product_attention": self.attend}
        return FunctionType(func.__code__, names, argdefs=func.__defaults__)(
            *args, **(kwargs or {})
        )
