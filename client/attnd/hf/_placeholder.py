"""What a RemoteCache's layers hold in place of their keys and values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from attnd.hf._errors import Unsupported


class Placeholder(torch.Tensor):
    """Has a shape, which a cache layer may crop and reorder, but no numbers to read."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[Placeholder], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Placeholder:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, *_: object) -> None:
        pass

    @staticmethod
    def like(new: torch.Tensor, length: int) -> Placeholder:
        batch, heads, _, width = new.shape
        return _shared((batch, heads, length, width), new.dtype, new.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} {list(self.shape)}, held by attnd>"

    def __deepcopy__(self, memo: object) -> Placeholder:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Placeholder, (self.shape, self.dtype, self.device)

    def _reshaped(self, operation: Callable[[torch.Tensor], torch.Tensor]) -> Placeholder:
        shape = operation(torch.empty(self.shape, device="meta")).shape
        return Placeholder(shape, self.dtype, self.device)

    def __getitem__(self, index: Any) -> Placeholder:
        return self._reshaped(lambda tensor: tensor[index])

    def index_select(self, dim: Any, index: torch.Tensor) -> Placeholder:
        return self._reshaped(lambda tensor: tensor.index_select(dim, index.to("meta")))

    def repeat_interleave(self, repeats: int, dim: int) -> Placeholder:  # type: ignore[override]
        return self._reshaped(lambda tensor: tensor.repeat_interleave(repeats, dim))

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:
        raise Unsupported(
            "a RemoteCache's keys and values are on attnd, so they cannot be read or changed here: "
            "export its sequences with cache.remote.export_sequence, or use a DynamicCache"
        )

    data_ptr = numpy = tolist = untyped_storage = __torch_dispatch__


_shared = functools.lru_cache(16)(Placeholder)  # one serves all of a step's layers of its shape
