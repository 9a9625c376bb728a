"""What a RemoteCache gives a model in place of a layer's keys and values.

A model first hands its new keys to the cache, and then calls attention. The new keys wait here in
between, so that one request can both write and attend.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from attnd.hf._deferred import Deferred, description_of
from attnd.hf._host import host_tensor
from attnd.hf._local import Attended, attend_locally

_MAX_HEAD_DIM = 1024


class Owner(Protocol):
    def attend(self, history: History, q: torch.Tensor, arguments: dict[str, Any]) -> Attended: ...
    def keep_local(self, history: History) -> None: ...
    def abandon_step(self) -> None: ...


@dataclass(eq=False)
class History:
    owner: Owner
    layer: int
    first: int  # a sliding layer shows the model no earlier token
    span: range  # the new tokens' columns
    new: tuple[torch.Tensor, torch.Tensor]  # [batch, heads, tokens, width]
    padded: bool = False  # attnd lacks the values of some columns
    sent: bool = False  # layers that share keys and values attend again without writing
    latent: Any = None  # the attention module, if `new` is a latent that it would expand

    @property
    def position(self) -> int:
        return self.span.start

    def deferred(self, part: int, heads: int = 0, width: int = 0) -> Deferred:
        """For all of the layer's keys, which are part 0, or values. The sizes are by default the
        new ones'."""
        new = self.new[part]
        rows, new_heads, _, new_width = new.shape
        shape = rows, heads or new_heads, self.span.stop - self.first, width or new_width
        return Deferred(
            shape, new.dtype, new.device, (self, part), lambda: self._materialise()[part]
        )

    def _materialise(self) -> tuple[torch.Tensor, torch.Tensor]:
        self.owner.keep_local(self)
        return self.latent.expand_kv(*self.new) if self.latent else self.new

    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The new keys and values as the server holds them, in `blhd`."""
        k, v = (torch.cat(self.new, -1), self.new[0]) if self.latent else self.new
        return k.transpose(1, 2), v.transpose(1, 2)

    def _over_all_keys(self, arguments: dict[str, Any]) -> torch.Tensor | None:
        """The mask, with the tokens before `first` hidden in front."""
        mask: torch.Tensor | None = arguments.get("mask")
        reach = self.position - self.first
        if not self.first or (mask is None and 0 <= arguments.get("window_left", -1) <= reach):
            return mask
        mask = host_tensor([True]) if mask is None else mask
        mask = mask.expand(*mask.shape[:-1], reach + self.new[0].shape[2])
        hidden = -torch.inf if mask.is_floating_point() else 0
        return torch.nn.functional.pad(mask, (self.first, 0), value=hidden)

    def attend(self, q: torch.Tensor, arguments: dict[str, Any]) -> Attended:
        """Takes q and gives the output in `blhd`."""
        if self.first:
            arguments = arguments | {"mask": self._over_all_keys(arguments)}
        return self._through_latent(self.owner.attend, q, arguments)

    def mean_value(self, q: torch.Tensor) -> torch.Tensor:
        """For each of q's heads. Where padding is not stored, it is of the new values alone."""
        zero, arguments = torch.zeros_like(q[:, :1]), {"layout": "blhd", "scale": 1}
        if self.position and not self.padded:
            return self.attend(zero, arguments).output
        return self._through_latent(History._attend_to_new, zero, arguments).output

    def _attend_to_new(self, q: torch.Tensor, arguments: dict[str, Any]) -> Attended:
        return attend_locally(q, *self.stored(), arguments)

    def _through_latent(
        self, attend: Callable[..., Attended], q: torch.Tensor, arguments: dict[str, Any]
    ) -> Attended:
        if not self.latent:
            return attend(self, q, arguments)
        # Keys and values are linear in the latent. So their matrices can move to the query and the
        # output, and all heads read one small row for each token.
        width = self.latent.qk_nope_head_dim
        weight = self.latent.kv_b_proj.weight.view(q.shape[2], -1, self.new[0].shape[3])
        absorbed = torch.einsum("blhd,hdr->blhr", q[..., :width], weight[:, :width])
        scale = q.shape[3] ** -0.5 if arguments["scale"] is None else arguments["scale"]
        q = torch.cat([absorbed, q[..., width:]], -1)
        result = attend(self, q, arguments | {"scale": scale})
        output = result.output.to(weight.dtype)
        result.output = torch.einsum("blhr,hdr->blhd", output, weight[:, width:]).contiguous()
        return result


def history_of(key: torch.Tensor, value: torch.Tensor) -> History | None:
    """The history whose keys and values these are, if the model has touched neither."""
    keys, values = description_of(key), description_of(value)
    if isinstance(keys, tuple) and keys[1] == 0 and values == (keys[0], 1):
        history: History = keys[0]
        return history
    return None


def latent_attention(model: Any) -> list[Any]:
    return [m for m in model.modules() if hasattr(m, "expand_kv") and hasattr(m, "kv_b_proj")]


def can_absorb(module: Any, latent: torch.Tensor, rotary: torch.Tensor) -> bool:
    """Whether a module of latent attention can attend to its latent without expanding it."""
    linear = type(module.kv_b_proj) is torch.nn.Linear and module.kv_b_proj.bias is None
    return linear and latent.shape[3] + rotary.shape[3] <= _MAX_HEAD_DIM


@functools.cache
def defer_expansion(kind: Any) -> None:
    """Makes a class of latent attention pass a history through `expand_kv`."""
    expand = kind.expand_kv

    @torch.compiler.disable
    @functools.wraps(expand)
    def expand_kv(module: Any, latent: torch.Tensor, rotary: torch.Tensor) -> Any:
        history, projection = history_of(latent, rotary), module.kv_b_proj
        if not history or not can_absorb(module, latent, rotary):
            return expand(module, latent, rotary)
        history.latent = module
        heads = projection.out_features // (module.qk_nope_head_dim + module.v_head_dim)
        widths = module.qk_nope_head_dim + rotary.shape[3], module.v_head_dim
        return tuple(history.deferred(part, heads, widths[part]) for part in (0, 1))

    kind.expand_kv = expand_kv
