"""The diagnoses of a whole model's layers, as text, as JSON and as one page."""

from __future__ import annotations

import html
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnd.client import Client
from attnd.diagnosis import Diagnosis

if TYPE_CHECKING:
    from attnd.capture import Call

_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:64rem;margin:1.5rem auto;padding:0 1rem;
color:#1b1f24;background:#fff}table{border-collapse:collapse;width:100%}
th,td{text-align:left;padding:.2rem .8rem .2rem 0}i{display:block;height:.8rem}
.none i{background:#17753a}.rounding i{background:#d08700}.fault i{background:#b3261e}
#first{font-weight:700}iframe{width:100%;height:75rem;border:1px solid #ccc}"""
_HEADER = ["Layer", "PCC", "Relative L2", "Noise floor", "Severity", "Cause"]


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_finite, value)]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    return dict(_finite(asdict(diagnosis)))


@dataclass
class ModelDiagnosis:
    layers: dict[str, Diagnosis]
    pages: dict[str, str]  # of those that fail

    @property
    def passed(self) -> bool:
        return self.first_wrong is None

    @property
    def first_wrong(self) -> str | None:
        return next((name for name, each in self.layers.items() if not each.passed), None)

    def _summary(self) -> str:
        wrong = sum(not each.passed for each in self.layers.values())
        if not wrong:
            return f"PASS: all {len(self.layers)} layers are within their noise floor."
        first = self.first_wrong
        return f"FAIL: {wrong} of {len(self.layers)} layers are wrong, and the first is {first}."

    def _cells(self, name: str) -> list[str]:
        layer = self.layers[name]
        pcc = "undefined" if layer.accuracy.pcc is None else f"{layer.accuracy.pcc:.6f}"
        errors = [f"{each:.2e}" for each in (layer.accuracy.rel_l2, layer.noise_floor)]
        return [name, pcc, *errors, layer.severity, *([c.label for c in layer.causes[:1]] or [""])]

    def __str__(self) -> str:
        rows = [_HEADER, *map(self._cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        first = [str(self.layers[self.first_wrong])] if self.first_wrong else []
        return "\n".join([*lines, "", self._summary(), *first])

    def as_json(self) -> dict[str, Any]:
        layers = [{"name": name, **as_json(each)} for name, each in self.layers.items()]
        verdict = "pass" if self.passed else "fail"
        return {"verdict": verdict, "first_wrong": self.first_wrong, "layers": layers}

    def page(self) -> str:
        parts = [
            "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport "
            f"content='width=device-width,initial-scale=1'><title>attnd model diagnosis</title>"
            f"<style>{_STYLE}</style><h1>Attention by layer</h1>",
            f"<p id=summary>{html.escape(self._summary())} Each layer is judged on its own inputs.",
            f"<table id=layers><tr><th>{'<th>'.join(_HEADER)}"
            "<th width=25%>Error over the floor, up to 1000 times",
        ]
        for name, layer in self.layers.items():
            excess = min(max(layer.accuracy.rel_l2 / (layer.noise_floor or 1e-300), 1.1), 1000)
            parts.append(
                f"<tr class='{html.escape(layer.severity)}'"
                f"{' id=first' * (name == self.first_wrong)}>"
                f"<td>{'<td>'.join(map(html.escape, self._cells(name)))}"
                f"<td><i style='width:{100 * math.log(excess, 1000):.0f}%'></i>"
            )
        parts.append("</table>")
        parts += [
            f"<details{' open' * (name == self.first_wrong)}><summary>{html.escape(name)}</summary>"
            f'<iframe sandbox title="{html.escape(name)}" srcdoc="{html.escape(page)}">'
            "</iframe></details>"
            for name, page in self.pages.items()
        ]
        return "\n".join(parts)


def _gather(names: Iterable[str], diagnose: Callable[[str, Path], Diagnosis]) -> ModelDiagnosis:
    model = ModelDiagnosis({}, {})
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            model.layers[name] = diagnose(name, page := Path(folder, "page.html"))
            if not model.layers[name].passed:
                model.pages[name] = page.read_text("utf-8")
    return model


def diagnose_calls(client: Client, calls: Mapping[int, Call], **options: Any) -> ModelDiagnosis:
    """Takes what `attnd.capture.record` gives."""
    named = {f"layer {number}": call for number, call in calls.items()}
    return _gather(
        named,
        lambda name, page: client.diagnose(
            **named[name].arguments() | options, candidate=named[name].output, html=page
        ),
    )


def diagnose_files(client: Client, paths: Iterable[Path], **options: Any) -> ModelDiagnosis:
    return _gather(
        map(str, paths), lambda name, page: client.diagnose_file(name, html=page, **options)
    )
