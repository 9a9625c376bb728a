"""Catches the calls of PyTorch's scaled_dot_product_attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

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
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", self.attend):
            return func(*args, **(kwargs or {}))
