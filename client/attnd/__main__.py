"""The command line: python -m attnd diagnose, model or check."""

from __future__ import annotations

import argparse
import json
import os
import pkgutil
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attnd import AttndError, Client, layers
from attnd.engine import nearest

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


def _show(model: layers.ModelDiagnosis, arguments: argparse.Namespace) -> bool:
    if arguments.html:
        arguments.html.write_text(model.page(), "utf-8")
    print(json.dumps(model.as_json()) if arguments.json else model)
    return model.passed


def _diagnose(client: Client, arguments: argparse.Namespace, options: dict[str, Any]) -> bool:
    if not arguments.file.is_dir():
        diagnosis = client.diagnose_file(arguments.file, html=arguments.html, **options)
        print(json.dumps(layers.as_json(diagnosis)) if arguments.json else diagnosis)
        return diagnosis.passed
    paths = [*arguments.file.glob("*.safetensors")]
    if not paths:
        raise ValueError(f"{arguments.file} holds no .safetensors file")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))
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


def _model(client: Client, arguments: argparse.Namespace, options: dict[str, Any]) -> bool:
    import torch

    from attnd.capture import record

    run = _function(arguments.model) if ":" in arguments.model else _forward_pass(arguments)
    with torch.no_grad(), record(eager=True) as calls:
        run()
    return _show(layers.diagnose_calls(client, calls, **options), arguments)


def _check(client: Client, arguments: argparse.Namespace, options: dict[str, Any]) -> bool:
    names = ("features", "tensors", "device", "seed", "seconds", "allow_rounding", "folder")
    settings = {name: getattr(arguments, name) for name in names}
    dtypes = arguments.dtypes and arguments.dtypes.split(",")
    report = client.check(_function(arguments.kernel), dtypes=dtypes, **settings)
    failures = [
        vars(each) | {"diagnosis": each.diagnosis and layers.as_json(each.diagnosis)}
        for each in report.failures
    ]
    whole = vars(report) | {"passed": report.passed, "failures": failures}
    print(json.dumps(whole, default=str) if arguments.json else report)
    return report.passed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m attnd")
    commands = parser.add_subparsers(required=True, dest="command")

    def command(name: str, run: Callable[..., bool], purpose: str) -> Callable[..., object]:
        own = commands.add_parser(
            name,
            help=purpose,
            epilog="Exits with 0 on a pass, 1 on a fail, and 2 if there was no result. "
            "The key, if any, is ATTND_API_KEY.",
        )
        own.set_defaults(run=run, options=[], refuse=own.error)
        own.add_argument(
            "--url", help="default: ATTND_URL, or else an Engine, or else http://127.0.0.1:8080"
        )
        own.add_argument("--json", action="store_true", help="print the result as JSON")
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
    for add in model, check:
        add("--device", default="cpu", help="PyTorch's; default: %(default)s")
    return parser


def main() -> int:
    arguments, more = _parser().parse_known_args()  # options may follow a flag
    words = [*arguments.options, *more]
    for word in words:
        if "=" not in word or word[0] == "-" or arguments.command == "check":
            arguments.refuse(f"{word} is neither a flag nor an OPTION=VALUE that it takes")
    key = os.environ.get("ATTND_API_KEY")
    try:
        with Client(arguments.url, api_key=key) if arguments.url else nearest() as client:
            return (
                0 if arguments.run(client, arguments, dict(w.split("=", 1) for w in words)) else 1
            )
    except (AttndError, OSError, ValueError, ImportError, RuntimeError) as error:
        print(f"attnd: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
