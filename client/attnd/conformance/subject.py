"""The kernel under test: which tensors it takes, and a call of it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnd._tensors import NAMES, dtype_name, torch_of
from attnd.conformance.cases import Case
from attnd.conformance.inputs import Array, Inputs

Kernel = Callable[..., Any]
DTYPES = {code.lower(): NAMES[code] for code in ("F32", "F16", "BF16", "F64")}


def as_floats(tensor: Any) -> NDArray[np.float64]:
    return np.asarray(tensor.detach().cpu().double() if torch_of(tensor) else tensor, np.float64)


class Subject:
    def __init__(self, kernel: Kernel, library: str, device: str) -> None:
        self.kernel, self.library, self.device = kernel, library, device

    def convert(self, arguments: dict[str, Any], dtype: str) -> dict[str, Any]:
        """q, k, v and a float mask get the dtype."""
        converted = dict(arguments)
        for name, value in arguments.items():
            if not isinstance(value, np.ndarray):
                continue
            narrow = name in ("q", "k", "v", "mask") and value.dtype.kind == "f"
            if self.library == "torch":
                torch = importlib.import_module("torch")
                wanted = getattr(torch, DTYPES[dtype]) if narrow else None
                converted[name] = torch.from_numpy(value).to(self.device, wanted)
            elif narrow:
                owner = importlib.import_module("ml_dtypes") if dtype == "bf16" else np
                converted[name] = value.astype(getattr(owner, DTYPES[dtype]))
        return converted

    def run(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The kernel's results, by a diagnosis' names. It gets copies, which it may overwrite."""
        own = {
            name: value.clone() if torch_of(value) else getattr(value, "copy", lambda v=value: v)()
            for name, value in arguments.items()
        }
        result = self.kernel(own.pop("q"), own.pop("k"), own.pop("v"), **own)
        results = result if isinstance(result, tuple | list) else [result]
        if results[0] is None or (arguments.get("return_lse") and len(results) < 2):
            raise ValueError("it must return the output, or with return_lse the output and the lse")
        return {"candidate": results[0], "lse": results[1] if arguments.get("return_lse") else None}

    def output(self, inputs: Inputs) -> Array:
        results = self.run(self.convert(inputs.arguments(), inputs.dtype))
        return inputs.padded(as_floats(results["candidate"]))

    def prime(self, inputs: Inputs) -> None:
        """A call that is made only for what it may leave behind, so the kernel may refuse it."""
        with contextlib.suppress(Exception):
            self.output(inputs)

    def refusal(self, case: Case) -> str | None:
        """A kernel need take only one kind of mask."""
        for variant in range(1 + ("mask" in case.features)):
            try:
                self.run(
                    self.convert(replace(case, variant=variant).inputs().arguments(), case.dtype)
                )
                return None
            except Exception as error:
                refusal = f"{type(error).__name__}: {error}"
        return refusal


def meet(
    kernel: Kernel, plain: Case, library: str | None, dtypes: Sequence[object] | None, device: str
) -> tuple[Subject, list[str]]:
    """Finds the library and the dtypes in which the kernel takes a plain call."""
    known = {name: code for code, full in DTYPES.items() for name in (code, full)}
    if unknown := [each for each in dtypes or () if dtype_name(each) not in known]:
        raise ValueError(f"dtypes holds {unknown[0]!r}, but may hold {', '.join(DTYPES)}")
    if library not in (None, "numpy", "torch"):
        raise ValueError(f"tensors is {library!r}, but must be 'numpy' or 'torch'")
    asked, refusals = [known[dtype_name(each)] for each in dtypes or ()], []
    for name in [library] if library else ["numpy", "torch"] if device == "cpu" else ["torch"]:
        subject, taken = Subject(kernel, name, device), []
        for dtype in asked or ["f32", "f16", "bf16"]:
            refusal = subject.refusal(replace(plain, dtype=dtype))
            refusals += [f"{name} {dtype}: {refusal}"] if refusal else []
            taken += [] if refusal else [dtype]
        if taken:
            return subject, asked or taken
    raise ValueError("the kernel fails on a plain call:\n" + "\n".join(refusals))
