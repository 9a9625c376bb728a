"""attnd in place of PyTorch's scaled_dot_product_attention.

with attnd.pytorch.offload():
    model(**inputs)
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

import attnd
from attnd._intercept import Interceptor
from attnd._sdpa import autocast, refuse_training

_target: ContextVar[tuple[attnd.Client, dict[str, Any]] | None] = ContextVar("target", default=None)
_default_engine = functools.cache(attnd.Engine)


def _compute(*args: Any) -> torch.Tensor:
    client, options = _target.get() or (_default_engine(), {})
    return client.scaled_dot_product_attention(*args, **options)


@torch.library.custom_op("attnd::attention", mutates_args=())
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.ops.attnd.attention`. It runs where `offload` says, or else on an Engine."""
    return _compute(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa).contiguous()


@attention.register_fake
def _(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> Any:
    heads = [t.shape[-3] for t in (query, key, value) if t.ndim > 2]
    batch = torch.broadcast_shapes(*(t.shape[:-3] for t in (query, key, value)))
    return query.new_empty(*batch, *sorted(heads)[-1:], query.shape[-2], value.shape[-1])


class _Offloader(Interceptor):
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            refuse_training(dropout_p, query, key, value, attn_mask)
            q, k, v = autocast(query, key, value)
            output: torch.Tensor = attention(q, k, v, attn_mask, is_causal, scale, enable_gqa)
        else:  # the operator's dispatch costs more than a step
            output = _compute(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if output.shape != query.shape or query.is_contiguous() or not output.is_contiguous():
            return output
        # PyTorch's output has its axes in the query's order, and models view it so.
        return torch.empty_like(query, dtype=output.dtype).copy_(output)


@contextmanager
def offload(client: attnd.Client | str | None = None, **options: Any) -> Iterator[attnd.Client]:
    """Runs this thread's calls of scaled_dot_product_attention on attnd, with these options.

    `client` is an Engine, a Client or a URL. By default it is an Engine that the process shares.
    """
    chosen = attnd.Client(client) if isinstance(client, str) else client or _default_engine()
    token = _target.set((chosen, options))
    try:
        with _Offloader():
            yield chosen
    finally:
        _target.reset(token)
