"""One call of a model's `forward`: what it was given, and the same call on more or fewer tokens."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from attnd.hf._errors import NotReusable, Unsupported

# Arguments that ask for an output at every token, and others that decide no key.
_OUTPUTS_BY_TOKEN = ("labels", "output_hidden_states", "output_router_logits")
_KEYS_UNCHANGED = {*_OUTPUTS_BY_TOKEN, "cache", "past_key_values", "cache_position"}
_KEYS_UNCHANGED |= {"logits_to_keep", "output_attentions", "return_dict", "use_cache"}
# In a model that also takes images or sound, zeros in these mean text.
_MODALITIES = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")
_NO_LOSS = -100


class Forward:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model = model
        self._parameters = inspect.signature(type(model).forward).parameters
        names = list(self._parameters)[1 : len(args) + 1]
        self.arguments = dict(zip(names, args, strict=True)) | kwargs
        self._prepended = 0

    @property
    def ids(self) -> torch.Tensor | None:
        """[batch, tokens]"""
        ids = self.arguments.get("input_ids")
        return ids if isinstance(ids, torch.Tensor) and ids.ndim == 2 else None

    @property
    def length(self) -> int:
        inputs = self.arguments.get("inputs_embeds") if self.ids is None else self.ids
        return 0 if inputs is None else int(inputs.shape[1])

    def common_length(self, tokens: list[int]) -> int:
        """The length of the longest start of `tokens` with which every row begins."""
        if self.ids is None:
            return 0
        ids = self.ids[:, : len(tokens)].cpu()
        same = (ids == torch.tensor(tokens[: ids.shape[1]], device="cpu")).all(0)
        return int(same.cumprod(0).sum())

    def may_start_at(self, start: int) -> bool:
        """Whether the mask or the positions, if any, let the first token stand there."""
        mask, positions = (self.arguments.get(name) for name in ("attention_mask", "position_ids"))
        if isinstance(mask, torch.Tensor):
            return mask.shape[-1] == start + self.length
        return positions is None or bool((positions[..., 0] == start).all())

    def check_plain(self, start: int) -> None:
        """Raises NotReusable unless these are tokens from `start` on, with nothing else."""
        if self.ids is None:
            raise NotReusable("the model was given no token ids")
        for name, value in self.arguments.items():
            if not self._is_plain(name, value, start):
                what = "is not all ones" if name == "attention_mask" else "may change the keys"
                raise NotReusable(f"the argument {name!r} {what}")

    def _is_plain(self, name: str, value: Any, start: int) -> bool:
        if value is None or name == "input_ids" or name in _KEYS_UNCHANGED:
            return True
        if not isinstance(value, torch.Tensor):
            return name == "mm_encoder_outputs" and value == {}
        if name == "attention_mask":
            return value.shape[1:] == (start + self.length,) and bool((value == 1).all())
        if name == "position_ids":
            counted = torch.arange(start, start + self.length, device=value.device)
            return value.shape[-1] == self.length and bool((value == counted).all())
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

    def prepend(self, tokens: list[int], reason: str) -> None:
        """Puts back the tokens that the caller left out. `output` takes their results away."""
        given, ids, count = self.arguments, self.ids, len(tokens)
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
            counted = torch.arange(count + self.length, device=positions.device)
            given["position_ids"] = counted.repeat(*positions.shape[:-1], 1)
        given["input_ids"] = torch.cat([ids.new_tensor(tokens).expand(len(ids), -1), ids], 1)
        self._prepended = count

    def _lacks_start(self, name: str, count: int) -> bool:
        """Whether this argument has an entry for each token, and those before are unknown."""
        value = self.arguments[name]
        if value is None or name == "input_ids" or name in _KEYS_UNCHANGED:
            return False
        if name == "attention_mask":
            return getattr(value, "shape", ())[1:] != (count + self.length,)
        if name == "position_ids":
            return not self._is_plain(name, value, count)
        is_tensor = isinstance(value, torch.Tensor) and not name.startswith("pixel_")
        return is_tensor and value.shape[1:2] == (self.length,)

    def output(self, output: Any) -> Any:
        """The model's output, for the tokens that the caller gave."""

        def trimmed(tensor: torch.Tensor) -> torch.Tensor:
            by_token = tensor.ndim == 3 and tensor.shape[1] == self.length
            return tensor[:, self._prepended :] if by_token else tensor

        return tree_map_only(torch.Tensor, trimmed, output) if self._prepended else output
