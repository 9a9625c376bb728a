"""Prefix reuse in one architecture: each way to run a prompt, after a hit, against eager attention.

A run that differs is repeated on a cold RemoteCache, to say which of the two erred.
"""

from __future__ import annotations

import inspect
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.functional import pad
from transformers.modeling_outputs import BaseModelOutputWithPooling

import attnd.hf
from attnd.hf import _architectures
from bench import tiny
from bench.document import table

REUSED, COMPUTED, REFUSED, WRONG = "reused", "computed", "refused", "WRONG"
UNBUILT = "not built"
PADDED_BATCHES, CONTINUOUS_BATCHING = "padded batches", "continuous batching"
TOKENS, MATCHED, TOLERANCE = 76, 64, 2e-4
PADDING = 101  # no prompt has this token
IMAGE = slice(20, 24)  # of the prompt

FAMILIES: dict[str, Any] = {
    "Causal language models": transformers.AutoModelForCausalLM,
    "Image-text models": transformers.AutoModelForImageTextToText,
}

Mode = Callable[[Any, torch.Tensor, Any], torch.Tensor]  # from a model, a prompt and any cache


class Verdict(NamedTuple):
    outcome: str
    note: str = ""
    modes: int = 0  # that ran with eager attention
    model_types: tuple[str, ...] = ()


class CountingCache(attnd.hf.RemoteCache):
    computed = 0  # tokens

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *a: Any, **k: Any) -> Any:
        self.computed += key_states.shape[2] if layer_idx == 0 else 0
        return super().update(key_states, value_states, layer_idx, *a, **k)


def random_tokens(count: int, seed: int) -> torch.Tensor:
    return torch.randint(4, 100, (1, count), generator=torch.Generator().manual_seed(seed))


def prompt(seed: int) -> torch.Tensor:
    """It holds the special tokens, from which some models count positions, and ends with a repeat
    for prompt lookup to find."""
    ids = random_tokens(TOKENS, seed)
    ids[0, 8:12], ids[0, -3:] = torch.arange(4), ids[0, 40:43]
    return ids


def changed(ids: torch.Tensor, where: slice) -> torch.Tensor:
    other = ids.clone()
    other[:, where] = random_tokens(TOKENS, 99)[:, where]
    return other


def generate(model: Any, ids: torch.Tensor | None, cache: Any, **options: Any) -> torch.Tensor:
    torch.manual_seed(1)
    options = {"attention_mask": torch.ones(1, TOKENS, dtype=torch.long)} | options
    options = {"do_sample": False, "num_beams": 1, "use_cache": True} | options
    options |= {} if cache is None else {"cache": cache}
    output = model.generate(
        input_ids=ids,
        max_new_tokens=2,
        min_new_tokens=2,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


def generation(**options: Any) -> Mode:
    return lambda model, ids, cache: generate(model, ids, cache, **options)


def call_on_the_rest(model: Any, ids: torch.Tensor, cache: Any, **given: Any) -> torch.Tensor:
    given |= {} if cache is None else {"cache": cache}
    logits: torch.Tensor = model(input_ids=ids[:, getattr(cache, "matched", 0) :], **given).logits
    return logits[:, MATCHED - TOKENS :]


def two_calls(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    """In the second, the model counts positions in its own way."""
    rest = ids[:, getattr(cache, "matched", 0) :]
    cache = model(input_ids=rest, cache=cache, use_cache=True).cache
    return torch.as_tensor(model(input_ids=ids[:, -1:], cache=cache).logits)


def call_on_all(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    return torch.as_tensor(model(input_ids=ids, **{} if cache is None else {"cache": cache}).logits)


def assisted(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    assistant = tiny.assistant(model.config.get_text_config().vocab_size)
    return generate(model, ids, cache, assistant_model=assistant)


def embedded(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    return generate(model, None, cache, inputs_embeds=2 * model.get_input_embeddings()(ids))


def token_types(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    """As a processor gives them for text."""
    names = [n for n in inspect.signature(model.forward).parameters if n.endswith("token_type_ids")]
    return generate(model, ids, cache, **{names[0]: torch.zeros_like(ids)})


def in_a_batch(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    rows = torch.cat([ids, changed(ids, slice(30, None))])
    return generate(model, rows, cache, attention_mask=torch.ones_like(rows))


def in_a_padded_batch(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    return generate(model, ids, cache, attention_mask=mask_of(ids))


def left_padded(rows: list[torch.Tensor], width: int) -> torch.Tensor:
    return torch.cat([pad(row, (width - row.shape[1], 0), value=PADDING) for row in rows])


def mask_of(ids: torch.Tensor) -> torch.Tensor:
    return (ids != PADDING).long()


def continuously(model: Any, rows: list[torch.Tensor]) -> torch.Tensor:
    """The log-probabilities of each row's greedy tokens, from `generate_batch`. Its steps are
    small, so that prompts are split and share steps with decoding."""
    generation = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        page_size=16, num_blocks=64, max_batch_tokens=64, return_logprobs=True
    )
    results = model.generate_batch([row.tolist() for row in rows], generation, batching).values()
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(errors[0])
    return torch.tensor([result.logprobs for result in results])


def one_by_one(model: Any, rows: list[torch.Tensor]) -> torch.Tensor:
    """The same without a batch or a cache."""
    found = []
    for row in rows:
        for _ in range(3):
            best = model(input_ids=row[None]).logits[0, -1].log_softmax(0).max(0)
            row = torch.cat([row, best.indices[None]])
            found.append(best.values)
    return torch.stack(found).view(len(rows), -1)


def with_an_image(seed: int, **options: Any) -> Mode:
    """The image is given as features, since those have one form in most architectures."""

    def run(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
        width = model.get_input_embeddings().weight.shape[1]
        rows = torch.randn(4, width, generator=torch.Generator().manual_seed(seed))
        features = [rows] if options.get("as_list") else rows[None]
        outputs = {"image": BaseModelOutputWithPooling(pooler_output=features)}  # type: ignore[arg-type]
        given = {name: value for name, value in options.items() if name != "as_list"}
        return generate(model, ids, cache, mm_encoder_outputs=outputs, **given)

    return run


PADDED = (torch.arange(TOKENS) >= 5).long()[None]
# These must skip the matched tokens.
HITS: dict[str, Mode] = {
    "two calls": two_calls,
    "greedy search": generation(),
    "sampling": generation(do_sample=True, num_return_sequences=2),
    "beam search": generation(num_beams=2),
    "beam sampling": generation(num_beams=2, do_sample=True),
    "prompt lookup": generation(prompt_lookup_num_tokens=3),
    "an assistant": assisted,
    "chunked prefill": generation(prefill_chunk_size=40),
    "guidance": generation(guidance_scale=1.5),
}
OTHERS: dict[str, Mode] = {
    "a call on all": call_on_all,
    "a padded call on the rest": lambda *run: call_on_the_rest(*run, attention_mask=PADDED),
    "padding": generation(attention_mask=PADDED),
    "positions": generation(position_ids=2 * torch.arange(TOKENS)[None] // 3),
    "token types": token_types,
    "embeddings": embedded,
    "other tokens": lambda model, ids, cache: generate(model, changed(ids, slice(30, 33)), cache),
    "a batch": in_a_batch,
}
IMAGES: dict[str, Mode] = {
    "an image": with_an_image(1),
    "an image in a list": with_an_image(2, as_list=True),
    "an image in chunks": with_an_image(3, prefill_chunk_size=16),
    "an image in a list, in chunks": with_an_image(4, as_list=True, prefill_chunk_size=16),
}


@contextmanager
def listed(model_types: tuple[str, ...]) -> Iterator[None]:
    """Lets an architecture be tried before it is on the list."""
    added = set(model_types) - _architectures.REUSABLE
    _architectures.REUSABLE.update(added)
    try:
        yield
    finally:
        _architectures.REUSABLE.difference_update(added)


def error_of(mode: Mode, model: Any, ids: torch.Tensor, cache: Any, expected: torch.Tensor) -> str:
    try:
        output = mode(model, ids, cache)
    except Exception as error:
        return repr(error)
    finite = expected.isfinite() & (expected.abs() < 1e9)
    if output.shape != expected.shape:
        return f"shape {list(output.shape)}"
    relative = float((output - expected)[finite].norm() / expected[finite].norm())
    return "" if relative <= TOLERANCE else f"relative error {relative:.2g}"


class Trial:
    def __init__(self, eager: Any, model: Any) -> None:
        self.eager, self.model = eager, model
        self.errors: list[str] = []
        self.modes = 0
        self._caches: dict[str, attnd.Cache] = {}

    def publish(self, ids: torch.Tensor, mode: Mode) -> None:
        with CountingCache(self.model, prefix=ids) as cache:
            self._caches[cache.remote.name] = cache.remote
            mode(self.model, ids, cache)

    def check(self, name: str, mode: Mode, ids: torch.Tensor, **settings: Any) -> bool | None:
        """Whether it skipped the matched tokens. None if eager attention cannot run it."""
        try:
            expected = mode(self.eager, ids, None)
        except Exception:
            return None
        self.modes += 1
        with CountingCache(self.model, prefix=ids, attention_mask=mask_of(ids), **settings) as warm:
            error = error_of(mode, self.model, ids, warm, expected)
        if error:
            with CountingCache(self.model) as cold:
                also = error_of(mode, self.model, ids, cold, expected)
            if not (also and error.startswith("Unsupported")):
                self.errors.append(f"{name}, {'even cold' if also else 'warm'}: {error}")
        return warm.matched >= MATCHED and 0 < warm.computed < MATCHED

    def check_continuous(self, rows: list[torch.Tensor]) -> bool:
        """Whether the model runs in transformers' continuous batching."""
        try:
            output = continuously(self.model, rows)
        except attnd.hf.Unsupported:
            return False
        except Exception as error:
            with suppress(Exception):  # unless transformers cannot batch it with any attention
                continuously(self.eager, rows)
                self.errors.append(f"continuous batching: {error!r}")
            return False
        if found := error_of(lambda *_: output, None, output, None, one_by_one(self.eager, rows)):
            self.errors.append(f"continuous batching: {found}")
        return True

    def delete_caches(self, client: attnd.Client) -> None:
        for info in client.caches():
            if info.name in self._caches:
                self._caches[info.name].delete()


def run_batches(trial: Trial, published: torch.Tensor) -> list[str]:
    """A padded batch publishes a row. That is then found alone, and under other padding."""
    row, short = prompt(3)[:, 5:], prompt(4)[:, -9:]
    cold, warm = left_padded([published, row, short], 79), left_padded([row, published], TOKENS)
    missed = []
    if trial.check("a padded batch", in_a_padded_batch, cold, prefill="local") is not None:
        found = [trial.check("a row of a batch", in_a_padded_batch, row)]
        found.append(trial.check("a padded batch again", in_a_padded_batch, warm))
        missed += [] if all(found) else [PADDED_BATCHES]
    return missed + ([] if trial.check_continuous([row[0], short[0]]) else [CONTINUOUS_BATCHING])


def run(trial: Trial) -> list[str] | None:
    """Gives the modes that should have skipped the matched tokens and did not, or None for all."""
    # A call publishes a longer prompt with another end, and `generate` publishes a second prompt.
    first, second = prompt(0), prompt(1)
    trial.publish(torch.cat([first[:, :MATCHED], random_tokens(40, 2)], 1), call_on_the_rest)
    if not trial.check("a call on the rest", call_on_the_rest, first):
        trial.check("greedy search", generation(), first)
        return None  # nothing is published, so every run is cold
    missed = [name for name, mode in HITS.items() if trial.check(name, mode, first) is False]
    for name, mode in OTHERS.items():
        trial.check(name, mode, first)
    if trial.check("greedy search, cold", generation(), second) is not None:
        name = "a call after generate"
        missed += [name] if trial.check(name, call_on_the_rest, second) is False else []
    missed += run_batches(trial, first)
    if (token := getattr(trial.model.config, "image_token_id", None)) is not None:
        third = prompt(2)
        third[:, IMAGE] = token
        for name, mode in [*IMAGES.items(), ("no image", call_on_the_rest), *IMAGES.items()]:
            trial.check(name, mode, third)
    # This comes last, since it leaves a model that cannot run it with fewer layers.
    trial.check("early exit", generation(assistant_early_exit=2), first)
    return missed


def compare(client: attnd.Client, auto: Any, config: Any) -> Verdict:
    """Raises if the configuration does not run with eager attention."""
    if config.is_encoder_decoder:
        return Verdict(REFUSED, "it has an encoder")
    eager = tiny.build(auto, config, "eager")
    call_on_all(eager, prompt(0), None)
    attnd.hf.register(client)
    model_types = tuple(dict.fromkeys([config.model_type, config.get_text_config().model_type]))
    with warnings.catch_warnings(record=True) as heard, listed(model_types):
        warnings.simplefilter("always", attnd.hf.NotReused)
        trial = Trial(eager, tiny.build(auto, config, "attnd"))
        try:
            missed = run(trial)
        except attnd.hf.Unsupported as error:
            return Verdict(REFUSED, str(error))
        except Exception as error:
            return Verdict(WRONG, repr(error))
        finally:
            trial.delete_caches(client)
    reasons = [str(each.message) for each in heard if each.category is attnd.hf.NotReused]
    if trial.errors:
        return Verdict(WRONG, "; ".join(trial.errors), trial.modes, model_types)
    if missed is not None and trial.modes < len(HITS):
        return Verdict(UNBUILT, "it cannot generate with eager attention")
    if missed is None:
        return Verdict(COMPUTED, reasons[0].partition("because ")[2], trial.modes, model_types)
    return Verdict(
        REUSED, f"but not in {', '.join(missed)}" * bool(missed), trial.modes, model_types
    )


def architectures() -> dict[tuple[str, str], Any]:
    """By family and name. Some are in both families, with a class for each."""
    return {
        (family, name): auto
        for family, auto in FAMILIES.items()
        for name in auto._model_mapping._model_mapping
    }


def examine(client: attnd.Client, auto: Any, name: str) -> Verdict:
    """Uses the first small configuration that runs with eager attention."""
    failures = ["no configuration is accepted"]
    with torch.no_grad():
        for config in tiny.configurations(transformers.CONFIG_MAPPING[name], is_decoder=True):
            try:
                return compare(client, auto, config)
            except Exception as error:
                failures.append(repr(error))
    return Verdict(UNBUILT, failures[min(1, len(failures) - 1)])


def as_shipped(verdict: Verdict) -> str:
    """The outcome for users, who get no reuse in an architecture that is not on the list."""
    is_listed = _architectures.REUSABLE.issuperset(verdict.model_types)
    only_warm = verdict.outcome == WRONG and "even cold" not in verdict.note
    return (
        COMPUTED if not is_listed and (verdict.outcome == REUSED or only_warm) else verdict.outcome
    )


def unlisted(verdicts: Iterable[Verdict]) -> list[str]:
    right = {name for each in verdicts if each.outcome == REUSED for name in each.model_types}
    return sorted(right - _architectures.REUSABLE)


def report(verdicts: dict[tuple[str, str], Verdict]) -> str:
    columns = [REUSED, COMPUTED, REFUSED, WRONG, UNBUILT]
    outcomes = {key: as_shipped(verdict) for key, verdict in verdicts.items()}
    rows = [
        [
            family,
            *(str(sum(k[0] == family and o == c for k, o in outcomes.items())) for c in columns),
        ]
        for family in FAMILIES
    ]
    parts = [
        table([f"transformers {transformers.__version__}", *map(str.capitalize, columns)], rows)
    ]
    for outcome in REUSED, COMPUTED, WRONG:
        if names := sorted({f"`{name}`" for (_, name), o in outcomes.items() if o == outcome}):
            text = textwrap.fill(", ".join(names), 110, break_on_hyphens=False)
            parts.append(f"### {outcome.capitalize()}\n\n{text}")
    for way in PADDED_BATCHES, CONTINUOUS_BATCHING:
        reused = (key for key, outcome in outcomes.items() if outcome == REUSED)
        if names := sorted({f"`{key[1]}`" for key in reused if way in verdicts[key].note}):
            text = textwrap.fill(", ".join(names), 110, break_on_hyphens=False)
            parts.append(f"### Reused, but not in {way}\n\n{text}")
    return "\n\n".join(parts)
