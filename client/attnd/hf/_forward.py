"""One call of a model's `forward`: what it was given, and the same call on more or fewer tokens."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from attnd.hf._architectures import check_batching
from attnd.hf._errors import NotReusable, Unsupported
from attnd.hf._host import host_range, host_tensor
from attnd.hf._padding import leading_zeros
from attnd.hf._tokens import PADDING, common_length, padding_of

# Arguments that ask for an output at every token, and others that decide no key.
_OUTPUTS_BY_TOKEN = ("labels", "output_hidden_states", "output_router_logits")
_KEYS_UNCHANGED = {*_OUTPUTS_BY_TOKEN, "cache", "past_key_values", "cache_position"}
_KEYS_UNCHANGED |= {"logits_to_keep", "output_attentions", "return_dict", "use_cache"}
# In a model that also takes images or sound, zeros in these mean text.
_MODALITIES = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")
_NO_LOSS = -100


@functools.cache
def _parameters_of(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class Forward:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model = model
        self._parameters = _parameters_of(type(model).forward)
        self.arguments = dict(zip(self._parameters[: len(args)], args, strict=True)) | kwargs
        self._prepended = 0

    @property
    def ids(self) -> torch.Tensor | None:
        """[batch, tokens]"""
        ids = self.arguments.get("input_ids")
        return ids if isinstance(ids, torch.Tensor) and ids.ndim == 2 else None

    @property
    def _shape(self) -> tuple[int, ...]:
        inputs = self.arguments.get("inputs_embeds") if self.ids is None else self.ids
        return (0, 0) if inputs is None else tuple(inputs.shape)

    @property
    def rows(self) -> int:
        return self._shape[0]

    @property
    def length(self) -> int:
        return self._shape[1]

    def mask(self, start: int) -> torch.Tensor | None:
        """[batch, columns], if the call has such a mask and its first token stands there."""
        mask = self.arguments.get("attention_mask")
        fits = isinstance(mask, torch.Tensor) and mask.shape == (self.rows, start + self.length)
        return mask if fits else None

    def _padding(self, start: int) -> torch.Tensor:
        mask = self.mask(start)
        return host_tensor([0] * self.rows) if mask is None else leading_zeros(mask)

    @property
    def tokens(self) -> torch.Tensor:
        """Of a plain call: its ids on the CPU, with PADDING."""
        assert self.ids is not None
        ids, mask = self.ids.to("cpu", torch.long, copy=True), self.arguments.get("attention_mask")
        return ids if mask is None else ids.masked_fill(mask[:, -self.length :].cpu() == 0, PADDING)

    def common_length(self, ids: torch.Tensor) -> int:
        return 0 if self.ids is None else common_length(self.ids.cpu(), ids)

    def may_start_at(self, start: int) -> bool:
        """Whether the mask or the positions, if any, let the first token stand there."""
        mask, positions = (self.arguments.get(name) for name in ("attention_mask", "position_ids"))
        if isinstance(mask, torch.Tensor):
            return mask.shape[-1] == start + self.length
        return positions is None or bool((positions[..., 0] == start).all())

    def check_plain(self, before: torch.Tensor) -> None:
        """Raises NotReusable unless these are tokens that follow those, with nothing else. Each row
        may have left padding, and must then count its positions from its first token."""
        if self.ids is None:
            raise NotReusable("the model was given no token ids")
        start = before.shape[1]
        padding = self._padding(start)
        if start and not torch.equal(padding.clamp(max=start), padding_of(before)):
            raise NotReusable("the argument 'attention_mask' has other padding than the cache")
        for name, value in self.arguments.items():
            if not self._is_plain(name, value, start, padding):
                masks = name == "attention_mask"
                what = "hides more than left padding" if masks else "may change the keys"
                raise NotReusable(f"the argument {name!r} {what}")
        if padding.any():
            check_batching(self.model)
            if self.arguments.get("position_ids") is None or "position_ids" not in self._parameters:
                raise NotReusable(
                    "its 'attention_mask' has padding, and without position_ids the model may "
                    "count that among the positions"
                )

    def _is_plain(self, name: str, value: Any, start: int, padding: torch.Tensor) -> bool:
        if value is None or name == "input_ids" or name in _KEYS_UNCHANGED:
            return True
        if not isinstance(value, torch.Tensor):
            return name == "mm_encoder_outputs" and value == {}
        if name == "attention_mask":
            real = host_range(start + self.length) >= padding[:, None]
            return value.shape[1:] == real.shape[1:] and bool((value.cpu() == real).all())
        if name == "position_ids":
            counted = host_range(start, start + self.length) - padding[:, None]
            fits = value.shape[-2:] in (counted.shape, (1, self.length), (self.length,))
            return fits and bool(((value.cpu() == counted) | (counted < 0)).all())
        config = self.model.config
        return name in _MODALITIES and config.get_text_config() is not config and not value.any()

    def state_positions(self, start: int) -> None:
        """Without positions, some models would add an offset that an earlier image left behind."""
        assert self.ids is not None
        if "position_ids" in self._parameters and self.arguments.get("position_ids") is None:
            counted = torch.arange(start, start + self.length, device=self.ids.device)
            self.arguments["position_ids"] = counted.repeat(len(self.ids), 1)

    def skippable(self) -> int:
        """The number of first tokens for which the caller wants no output."""
        kept = self.arguments.get("logits_to_keep")
        asked = (
            self.arguments.get(n, getattr(self.model.config, n, None)) for n in _OUTPUTS_BY_TOKEN
        )
        if (
            type(kept) is not int
            or kept <= 0
            or any(a is not None and a is not False for a in asked)
        ):
            return 0
        return max(self.length - kept, 0)

    def skip(self, count: int) -> None:
        """Leaves out the first tokens of a plain call."""
        rest = self.length - count
        for name in "input_ids", "position_ids", *_MODALITIES:
            if (value := self.arguments.get(name)) is not None:
                self.arguments[name] = value[..., -rest:].contiguous()

    def prepend(self, tokens: torch.Tensor, reason: str) -> None:
        """Puts back the tokens that the caller left out. `output` takes their results away."""
        given, ids, count = self.arguments, self.ids, tokens.shape[1]
        lacking = [name for name in given if self._lacks_start(name, count)]
        if ids is None or lacking:
            raise Unsupported(
                f"the {count} matched tokens cannot be reused, because {reason}. Nor can they be "
                f"computed, since {lacking[0] if lacking else 'the input'!r} leaves them out: give "
                "the model the whole prompt with its attention_mask, or leave out prefix"
            )
        if (kept := given.get("logits_to_keep")) is not None:
            given["logits_to_keep"] = (
                kept + count * (kept >= 0)
                if isinstance(kept, torch.Tensor)
                else min(kept or self.length, self.length)
            )
        if (labels := given.get("labels")) is not None:  # no token of this call predicts the first
            given["labels"] = torch.nn.functional.pad(labels[:, 1:], (count + 1, 0), value=_NO_LOSS)
            given.pop("logits_to_keep", None)
        if (positions := given.get("position_ids")) is not None:
            origins = self._origins(count)
            assert origins is not None
            counted = (host_range(count + self.length) - origins).clamp(min=0)
            given["position_ids"] = counted.to(positions).repeat(*positions.shape[:-2], 1, 1)
        given["input_ids"] = torch.cat([tokens.to(ids), ids], 1)
        self._prepended = count

    def _origins(self, start: int) -> torch.Tensor | None:
        """[batch, 1]: the column from which each row's positions count, if they do."""
        padding = self._padding(start)
        for each in padding, torch.zeros_like(padding):
            if self._is_plain("position_ids", self.arguments["position_ids"], start, each):
                return each[:, None]
        return None

    def _lacks_start(self, name: str, count: int) -> bool:
        """Whether this argument has an entry for each token, and those before are unknown."""
        value = self.arguments[name]
        if value is None or name == "input_ids" or name in _KEYS_UNCHANGED:
            return False
        if name == "attention_mask":
            return getattr(value, "shape", ())[1:] != (count + self.length,)
        if name == "position_ids":
            return self._origins(count) is None
        is_tensor = isinstance(value, torch.Tensor) and not name.startswith("pixel_")
        return is_tensor and value.shape[1:2] == (self.length,)

    def output(self, output: Any) -> Any:
        """The model's output, for the tokens that the caller gave."""

        def trimmed(tensor: torch.Tensor) -> torch.Tensor:
            by_token = tensor.ndim == 3 and tensor.shape[1] == self.length
            return tensor[:, self._prepended :] if by_token else tensor

        return tree_map_only(torch.Tensor, trimmed, output) if self._prepended else output
