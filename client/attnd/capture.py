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
from attnd._intercept import SDPA, Interceptor
from attnd._sdpa import autocast

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


@dataclass
class Call:
    """One call of scaled_dot_product_attention, copied to the CPU."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    output: torch.Tensor
    causal: bool
    scale: float | None

    def arguments(self) -> dict[str, Any]:
        """The same call as keyword arguments of `Client.attention`."""
        tensors = {"q": self.q, "k": self.k, "v": self.v, "mask": self.mask}
        return {**tensors, "causal": self.causal, "scale": self.scale, "align": "top_left"}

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
    def __init__(self, wanted: Container[int] | None) -> None:
        super().__init__()
        self.wanted, self.seen = wanted, 0
        self.calls: dict[int, Call] = {}

    def attend(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        output = SDPA(*args, **kwargs)
        if self.wanted is None or self.seen in self.wanted:
            given = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
            if given.get("dropout_p"):
                raise ValueError("the model's attention has dropout: call model.eval()")
            q, k, v, mask = map(_copy, autocast(*map(given.get, _SDPA_ARGUMENTS[:4])))
            self.calls[self.seen] = Call(
                q, k, v, mask, _copy(output), bool(given.get("is_causal")), given.get("scale")
            )
        self.seen += 1
        return output


@contextmanager
def record(layers: Container[int] | None = None) -> Iterator[dict[int, Call]]:
    """Gives the calls made in the block by their number, which in one forward pass is the layer's.

    `layers` keeps only those numbers.
    """
    with _Recorder(layers) as recorder:
        yield recorder.calls
    if not recorder.seen:
        raise RuntimeError(
            "the model never called torch.nn.functional.scaled_dot_product_attention; "
            'with transformers, load it with attn_implementation="sdpa"'
        )
