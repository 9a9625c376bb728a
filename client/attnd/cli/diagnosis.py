"""attnctl diagnose, model and check."""

from __future__ import annotations

import argparse
import functools
import json
import pkgutil
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attnd import Client, layers
from attnd.cli.commands import DEFAULT_URL, Commands, Exit, connect
from attnd.cli.terminal import activity_bar, printable
from attnd.conformance import Failure
from attnd.engine import nearest

Verdict = tuple[bool, object]  # whether it passed, and what to print

_TEXT = "Attention is all you need, but a kernel can get it wrong in many quiet ways. "


def _function(name: str) -> Callable[..., Any]:
    place, _, member = name.rpartition(":")
    sys.path.insert(0, str(Path(place).parent) if place.endswith(".py") else "")
    try:
        found = (
            runpy.run_path(place)[member] if place.endswith(".py") else pkgutil.resolve_name(name)
        )
    except (KeyError, AttributeError, ImportError) as error:
        raise ValueError(f"cannot load {name}: {error!r}") from None
    if not callable(found):
        raise ValueError(f"{name} is no function: write FILE.py:FUNCTION or MODULE:FUNCTION")
    return found  # type: ignore[no-any-return]


def _show(model: layers.ModelDiagnosis, arguments: argparse.Namespace) -> Verdict:
    if arguments.html:
        arguments.html.write_text(model.page(), "utf-8")
    return model.passed, json.dumps(model.as_json()) if arguments.json else model


def _diagnose(client: Client, arguments: argparse.Namespace, options: dict[str, Any]) -> Verdict:
    if not arguments.file.is_dir():
        diagnosis = client.diagnose_file(arguments.file, html=arguments.html, **options)
        shown = json.dumps(layers.as_json(diagnosis)) if arguments.json else diagnosis
        return diagnosis.passed, shown
    paths = [*arguments.file.glob("*.safetensors")]
    if not paths:
        raise ValueError(f"{arguments.file} holds no .safetensors file")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))
    with activity_bar(f"Judging {len(paths)} files"):
        return _show(layers.diagnose_files(client, paths, **options), arguments)


def _forward_pass(arguments: argparse.Namespace) -> Callable[[], object]:
    import transformers

    model = transformers.AutoModel.from_pretrained(
        arguments.model, dtype=arguments.dtype, attn_implementation=arguments.attention
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text or _TEXT * arguments.tokens
    ids = tokenizer(
        text, return_tensors="pt", truncation=True, max_length=arguments.tokens
    ).input_ids
    inputs = {"input_ids": ids.to(arguments.device)}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    return lambda: model.to(arguments.device).eval()(**inputs)


def _model(client: Client, arguments: argparse.Namespace, options: dict[str, Any]) -> Verdict:
    import torch

    from attnd.capture import record

    run = _function(arguments.model) if ":" in arguments.model else _forward_pass(arguments)
    with torch.no_grad(), record(eager=True) as calls:
        run()
    with activity_bar(f"Judging {len(calls)} layers"):
        return _show(layers.diagnose_calls(client, calls, **options), arguments)


def _as_json(failure: Failure) -> dict[str, Any]:
    fields = {name: value for name, value in vars(failure).items() if name != "picture"}
    return fields | {"diagnosis": failure.diagnosis and layers.as_json(failure.diagnosis)}


def _check(client: Client, arguments: argparse.Namespace, options: dict[str, Any]) -> Verdict:
    names = ("features", "tensors", "device", "seed", "seconds", "allow_rounding", "folder", "html")
    settings = {name: getattr(arguments, name) for name in names}
    dtypes = arguments.dtypes and arguments.dtypes.split(",")
    kernel = _function(arguments.kernel)
    with activity_bar(f"Checking {arguments.kernel}"):
        report = client.check(kernel, dtypes=dtypes, **settings)
    lists = {name: [*map(_as_json, getattr(report, name))] for name in ("failures", "warnings")}
    whole = vars(report) | {"passed": report.passed} | lists
    return report.passed, json.dumps(whole, default=str) if arguments.json else report


def _run(judge: Callable[..., Verdict], arguments: argparse.Namespace) -> Exit:
    for word in arguments.options:
        if "=" not in word or word[0] == "-" or arguments.command == "check":
            arguments.refuse(f"{word} is neither a flag nor an OPTION=VALUE that it takes")
    options = dict(word.split("=", 1) for word in arguments.options)
    with connect(arguments) if arguments.url else nearest() as client:
        passed, shown = judge(client, arguments, options)
    print(printable(shown, keep="\n"))
    return Exit.OK if passed else Exit.FAILED


def add_commands(commands: Commands) -> None:
    def command(name: str, judge: Callable[..., Verdict], purpose: str) -> Callable[..., object]:
        own = commands.add(
            name,
            functools.partial(_run, judge),
            purpose,
            url_help=f"default: ATTND_URL, or else an Engine, or else {DEFAULT_URL}",
            takes_json=True,
            epilog="Exits with 0 on a pass, 1 on a fail, and 2 if there was no result.",
        )
        own.set_defaults(options=[], error_code=2)
        return own.add_argument

    diagnose = command("diagnose", _diagnose, "judge a kernel's output, and name its error's cause")
    diagnose("file", type=Path, help="a file with q, k, v and candidate, or a folder of them")
    model = command("model", _model, "run a model, and judge the attention of each layer")
    model("model", help="a name or folder for transformers, or FILE.py:FUNCTION that runs a model")
    model("--dtype", default="auto", help="such as bfloat16")
    model("--attention", help="an implementation of transformers, such as eager or sdpa")
    model("--text", help="the input")
    model("--tokens", type=int, default=256, help="the most to use; default: %(default)s")
    for add in diagnose, model:
        add(
            "options",
            nargs="*",
            metavar="OPTION=VALUE",
            help="such as causal=true or min_pcc=0.999",
        )
        add("--html", type=Path, metavar="PAGE", help="also save the report as a page")
    check = command("check", _check, "run a kernel through the conformance suite")
    check("kernel", help="FILE.py:FUNCTION or MODULE:FUNCTION")
    check("--features", help="the options and tensors that it takes, such as causal,kv_lens")
    check("--dtypes", help="default: those of f32,f16,bf16 that it takes")
    check("--tensors", choices=["numpy", "torch"], help="default: the first that it takes")
    check("--seed", type=int, default=0)
    check("--seconds", type=float, default=45, help="0 is no limit; default: %(default)s")
    check("--allow-rounding", action="store_true", help="fail only for faults")
    check("--folder", type=Path, help="for the failing cases; default: a temporary one")
    check("--html", type=Path, metavar="PAGE", help="also save the report as a page")
    for add in model, check:
        add("--device", default="cpu", help="PyTorch's; default: %(default)s")
