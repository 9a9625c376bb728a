"""Records the attention calls of a PyTorch model, and saves them as files that attnd takes.

with attnd.capture.record() as calls:
    model(**inputs)
calls[7].save("layer7.safetensors")
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch

from attnd._calls import encode, is_causal_bias
from attnd._eager import Tracer
from attnd._intercept import SDPA, Interceptor
from attnd._sdpa import autocast

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


@dataclass
class Call:
    """One call of attention, copied to the CPU."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    output: torch.Tensor
    causal: bool
    scale: float | None
    softcap: float = 0.0

    def arguments(self) -> dict[str, Any]:
        """The same call as keyword arguments of `Client.attention`."""
        tensors = {"q": self.q, "k": self.k, "v": self.v, "mask": self.mask}
        options = {"causal": self.causal, "scale": self.scale, "align": "top_left"}
        return tensors | options | ({"softcap": self.softcap} if self.softcap else {})

    def save(self, path: str | PathLike[str], output: bool = True) -> None:
        """With the output, as `candidate`, the file is for /v1/diagnose; else /v1/attention."""
        with open(path, "wb") as file:
            file.writelines(
                encode(self.arguments() | {"candidate": self.output if output else None})
            )


def _copy(tensor: Any) -> Any:
    if tensor is None or is_causal_bias(tensor):
        return tensor
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


class _Recorder(Interceptor):
    def __init__(self, wanted: Container[int] | None, eager: bool | None) -> None:
        super().__init__()
        self.wanted, self.seen, self.eager = wanted, 0, eager
        self.calls: dict[int, Call] = {}
        self._tracer = Tracer()

    def other(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if self.eager is not False and (found := self._tracer.see(func, args, kwargs, result)):
            scores, v = found
            q, k, v = autocast(scores.q, scores.k.mT, v.expand(*result.shape[:-2], -1, -1))
            cap = scores.gain or 0.0
            self._keep([q, k, v, scores.mask, result], False, scores.scale * (cap or 1), cap)
        return result

    def attend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.eager is None:
            self.eager, self.seen = False, 0
            self.calls.clear()
        output = SDPA(*args, **kwargs)
        given = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
        if given.get("dropout_p") and self._wants:
            raise ValueError("the model's attention has dropout: call model.eval()")
        tensors = [*autocast(*map(given.get, _SDPA_ARGUMENTS[:4])), output]
        self._keep(tensors, bool(given.get("is_causal")), given.get("scale"))
        return output

    @property
    def _wants(self) -> bool:
        return self.wanted is None or self.seen in self.wanted

    def _keep(self, tensors: list[Any], causal: bool, scale: float | None, cap: float = 0) -> None:
        if self._wants:
            q, k, v, mask, output = map(_copy, tensors)
            self.calls[self.seen] = Call(q, k, v, mask, output, causal, scale, cap)
        self.seen += 1


@contextmanager
def record(
    layers: Container[int] | None = None, eager: bool | None = None
) -> Iterator[dict[int, Call]]:
    """Gives the calls made in the block by their number, which in one forward pass is the layer's.

    `layers` keeps only those numbers. Attention that is spelt out in products and a softmax counts
    if `eager` is true, and by default in a block that never calls scaled_dot_product_attention.
    """
    with _Recorder(layers, eager) as recorder:
        yield recorder.calls
    if not recorder.seen:
        raise RuntimeError(
            "the model never called torch.nn.functional.scaled_dot_product_attention, and has no "
            "eager attention that attnd knows; with transformers, load it with "
            'attn_implementation="sdpa"'
        )
