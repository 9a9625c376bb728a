"""Every architecture of transformers through attnd, against eager attention. Writes docs/models.md.

Arguments pick architectures by name, and leave the page as it is. `--only` picks one of the two
sweeps: attention itself, or prefix reuse. It fails if any architecture is wrong.
"""

from __future__ import annotations

import argparse
import gc
import json
import logging
import multiprocessing
import resource
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import attnd.hf
from bench import prefixes, tiny
from bench.document import publish, table
from bench.launch import Server

CAUSAL = "Causal language models"
FAMILIES: dict[str, Any] = {
    CAUSAL: transformers.AutoModelForCausalLM,
    "Text encoders": transformers.AutoModelForMaskedLM,
    "Text encoder-decoders": transformers.AutoModelForSeq2SeqLM,
    "Vision-language models, on text": transformers.AutoModelForImageTextToText,
    "Vision encoders": transformers.AutoModelForImageClassification,
    "Speech encoders": transformers.AutoModelForAudioClassification,
    "Other models": transformers.AutoModel,
}
# From best to worst. An architecture gets the worst of its runs.
RIGHT, LOCAL, REFUSED, WRONG = OUTCOMES = "right", "right, but local", "refused", "WRONG"
UNBUILT, EXHAUSTED = "not built", "it ran out of time or memory"
TOKENS, TOLERANCE = 20, 2e-4
SECONDS, MOST_BYTES = 30, 6 << 30  # for each architecture
PADDINGS = {"none": slice(0), "left": slice(7), "right": slice(13, None)}

Run = Callable[[Any], torch.Tensor]


class Verdict(NamedTuple):
    plain: str
    cached: str = ""  # with a RemoteCache
    note: str = ""


def text(padding: str) -> dict[str, torch.Tensor]:
    ids = torch.randint(4, 100, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, PADDINGS[padding]] = 0
    return {"input_ids": ids, "attention_mask": mask}


def forward_on_text(padding: str) -> Run:
    def run(model: Any) -> torch.Tensor:
        inputs = text(padding)
        if model.config.is_encoder_decoder:
            return torch.as_tensor(model(**inputs, decoder_input_ids=inputs["input_ids"][:, :9])[0])
        output: torch.Tensor = model(**inputs)[0]
        by_token = output.shape[:2] == inputs["input_ids"].shape
        return output[inputs["attention_mask"] == 1] if by_token else output

    return run


def forward_on_signal(model: Any) -> torch.Tensor:
    config, name = model.config, model.main_input_name
    size = getattr(config, "image_size", None) or 224
    shapes = {
        "pixel_values": (
            getattr(config, "num_channels", 3),
            *([size] * 2 if isinstance(size, int) else size),
        ),
        "input_values": (6000,),
        "input_features": (getattr(config, "num_mel_bins", 80), 3000),
    }
    if "input_features" in name and hasattr(config, "feature_projection_input_dim"):
        shapes[name] = (60, config.feature_projection_input_dim)
    inputs = {name: torch.randn(2, *shapes[name], generator=torch.Generator().manual_seed(0))}
    if name == "input_values" and hasattr(config, "num_mel_bins"):
        inputs[name] = inputs[name].repeat(1, 22)[:, : 1024 * 128].view(2, 1024, 128)
    elif name == "input_values":
        inputs["attention_mask"] = (torch.arange(6000) < torch.tensor([[6000], [4000]])).long()
    return torch.as_tensor(model(**inputs)[0])


def greedy(tokens: int) -> dict[str, Any]:
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    return {"do_sample": False, "num_beams": 1, "use_cache": True, **lengths, **outputs}


def generation(padding: str, remote: bool = False, **settings: Any) -> Run:
    def run(model: Any) -> torch.Tensor:
        through_attnd = remote and not hasattr(model, "is_baseline")
        with attnd.hf.RemoteCache(model, **settings) if through_attnd else nullcontext() as cache:
            given = {"cache": cache} if through_attnd else {}
            output = model.generate(**text(padding), **given, **greedy(5))
        return torch.stack(output.logits)

    return run


def generation_with_moves(model: Any) -> torch.Tensor:
    """The cache starts on the device, goes to attnd, passes through a handle and comes back."""
    inputs, logits = text("left"), []
    cache: Any = transformers.DynamicCache(config=model.config)
    with ExitStack() as stack:
        for leg in range(3):
            if leg == 1 and not hasattr(model, "is_baseline"):
                mask = inputs["attention_mask"]
                moved = attnd.hf.RemoteCache.from_local(model, cache, attention_mask=mask)
                cache = stack.enter_context(moved)
                with suppress(attnd.hf.Unsupported):  # some state may have to stay in the process
                    cache = stack.enter_context(attnd.hf.RemoteCache.attach(model, moved.detach()))
            elif isinstance(cache, attnd.hf.RemoteCache):
                cache = cache.to_local()
            output = model.generate(**inputs, cache=cache, **greedy(2))
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
            inputs = {"input_ids": output.sequences, "attention_mask": mask}
            logits += output.logits
    return torch.stack(logits)


def judge(model: Any, run: Run, expected: torch.Tensor) -> tuple[str, str]:
    try:
        torch.manual_seed(1)
        output = run(model)
    except (attnd.hf.Unsupported, attnd.InvalidRequest) as error:
        return REFUSED, str(error)
    except Exception as error:  # it does not name attnd, the cause and the way out
        return WRONG, repr(error)
    finite = expected.isfinite() & (expected.abs() < 1e9)
    relative = float((output - expected)[finite].norm() / expected[finite].norm())
    return (RIGHT, "") if relative <= TOLERANCE else (WRONG, f"relative error {relative:.2g}")


def expectations(model: Any, runs: list[Run]) -> dict[Run, torch.Tensor]:
    """Eager attention's results, for the runs that it manages."""
    expected = {}
    for run in runs:
        try:
            torch.manual_seed(1)
            if (output := run(model)).isfinite().any() and output.any():
                expected[run] = output
        except Exception:
            if run is runs[0]:
                raise
    return expected


def compare(client: attnd.Client, family: str, config: Any) -> Verdict:
    eager = tiny.build(FAMILIES[family], config, "eager")
    eager.is_baseline = True
    on_text = eager.main_input_name == "input_ids"
    plain = [*map(forward_on_text, PADDINGS)] if on_text else [forward_on_signal]
    generates = on_text and eager.can_generate()
    plain += [generation("left")] if generates else []
    remote = generates and not config.is_encoder_decoder
    cached = [generation(padding, remote=True) for padding in ("none", "left")]
    cached += [generation("left", True, prefill="local", local_tokens=3), generation_with_moves]
    cached = cached if remote else []
    expected = expectations(eager, plain + cached)
    if plain[0] not in expected:
        raise ValueError("its output is zero")

    calls: list[attnd.Metrics] = []
    attnd.hf.register(client, on_metrics=calls.append)
    outcomes, notes = [], []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", attnd.hf.NotOffloaded)
        try:
            model = tiny.build(FAMILIES[family], config, "attnd")
        except Exception as error:
            return Verdict(WRONG, "", repr(error))
        for runs in plain, cached:
            judged = {run: judge(model, run, expected[run]) for run in runs if run in expected}
            if judged.get(generation_with_moves, (RIGHT,))[0] == REFUSED:  # the cache still serves
                del judged[generation_with_moves]
            found = list(judged.values())
            warned = any(each.category is attnd.hf.NotOffloaded for each in heard)
            found += [(LOCAL, "")] if found and (warned or not calls) else []
            outcome, note = max(found, key=lambda each: OUTCOMES.index(each[0]), default=("", ""))
            outcomes.append(outcome)
            notes.append(note if calls or warned or note else "it has no attention")
    return Verdict(outcomes[0], outcomes[1], notes[0] or notes[1])


def examine(client: attnd.Client, family: str, name: str, **changes: Any) -> Verdict:
    """Uses the first small configuration that runs with eager attention."""
    failures = ["no configuration is accepted"]
    changes |= {"is_decoder": True} if family == CAUSAL else {}
    with torch.no_grad():
        for config in tiny.configurations(CONFIG_MAPPING[name], **changes):
            try:
                return compare(client, family, config)
            except Exception as error:
                failures.append(repr(error))
    return Verdict(UNBUILT, "", failures[min(1, len(failures) - 1)])


def _examine_and_send(pipe: Connection, examine: Any, url: str, *arguments: Any) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    pipe.send(examine(attnd.Client(url), *arguments))


def in_subprocess(examine: Any, url: str, *arguments: Any) -> Any:
    """A configuration that will not shrink can take all time or memory. That gives None."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_examine_and_send, args=(sender, examine, url, *arguments)
    )
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        process.join()


def architectures() -> dict[str, str]:
    """Each one's first family."""
    families: dict[str, str] = {}
    for family, auto in FAMILIES.items():
        for name in auto._model_mapping._model_mapping:
            families.setdefault(name, family)
    return families


def report(verdicts: dict[str, Verdict]) -> str:
    families, groups = architectures(), defaultdict(list)
    counts = {family: Counter[str]() for family in FAMILIES}
    for name, verdict in sorted(verdicts.items()):
        counts[families[name]][verdict.plain] += 1
        groups[verdict[:2]].append(f"`{name}`")
    columns = [*OUTCOMES, UNBUILT]
    rows = [[family, *(str(count[each]) for each in columns)] for family, count in counts.items()]
    cached = Counter(
        verdict.cached
        for name, verdict in verdicts.items()
        if families[name] == CAUSAL and verdict.plain != LOCAL and verdict.cached
    )
    parts = [
        table([f"transformers {transformers.__version__}", *map(str.capitalize, columns)], rows),
        f"Of the {cached.total()} causal language models that call attnd, {cached[RIGHT]} "
        f"({cached[RIGHT] / cached.total():.1%}) are right with their keys and values in a "
        f"`RemoteCache`.\nAnother {cached[LOCAL]} are right but keep some of them locally, and the "
        f"cache refuses {cached[REFUSED]}.",
    ]
    for (plain, remote), names in sorted(groups.items(), key=lambda g: columns.index(g[0][0])):
        title = plain.capitalize() + (f"; with a `RemoteCache`, {remote}" if remote else "")
        parts.append(
            f"### {title}\n\n{textwrap.fill(', '.join(names), 110, break_on_hyphens=False)}"
        )
    return "\n\n".join(parts)


def sweep_attention(url: str, names: list[str]) -> bool:
    """Says whether none is wrong."""
    families, verdicts = architectures(), {}
    for name in names or families:
        verdict = in_subprocess(examine, url, families[name], name)
        verdicts[name] = verdict or Verdict(UNBUILT, "", EXHAUSTED)
        print(name, json.dumps(verdicts[name])[:400], flush=True)
    if not names:
        publish("models.md", "sweep", report(verdicts))
    return not any(WRONG in verdict for verdict in verdicts.values())


def sweep_prefixes(url: str, names: list[str]) -> bool:
    """Says whether none is wrong."""
    with attnd.Client(url) as client:  # so that each child need not import what they all use
        prefixes.examine(client, transformers.AutoModelForCausalLM, "llama")
    gc.freeze()  # or each child's collector would copy all of this process's pages
    verdicts = {}
    for (family, name), auto in prefixes.architectures().items():
        if name in names or not names:
            verdict = in_subprocess(prefixes.examine, url, auto, name)
            verdicts[family, name] = verdict = verdict or prefixes.Verdict(UNBUILT, EXHAUSTED)
            print(name, prefixes.as_shipped(verdict), json.dumps(verdict), flush=True)
    if unlisted := prefixes.unlisted(verdicts.values()):
        print("These could be added to attnd.hf._architectures:", *unlisted)
    if not names:
        publish("models.md", "prefixes", prefixes.report(verdicts))
    return WRONG not in map(prefixes.as_shipped, verdicts.values())


def main() -> None:
    sweeps = {"attention": sweep_attention, "prefixes": sweep_prefixes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--only", choices=sweeps)
    given = parser.parse_args()
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")
    with Server() as server:
        chosen = [sweep for name, sweep in sweeps.items() if given.only in (None, name)]
        passed = [sweep(server.url, given.names) for sweep in chosen]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
