"""attnd in this process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote

import numpy as np

from attnd import _tensors
from attnd._calls import copy_out, split
from attnd._link import Part, cancellation
from attnd.client import Client
from attnd.conformance import Report
from attnd.results import Metrics, Result

if TYPE_CHECKING:
    import torch

_PACKAGES = {
    "libopenblas": "libopenblas0",
    "libhwloc": "libhwloc15",
    "libjansson": "libjansson4",
    "libnettle": "libnettle8",
}
_DTYPE_NAMES = {code.lower(): name for code, name in _tensors.NAMES.items()}


@functools.cache
def _module() -> Any:
    try:
        return importlib.import_module("_attnd")
    except ModuleNotFoundError:
        raise ImportError(
            "this attnd is only the client; for attnd.Engine, run `pip install .` at the root of "
            "the repository, not in client/"
        ) from None
    except ImportError as error:
        missing = " ".join(name for library, name in _PACKAGES.items() if library in str(error))
        advice = f"; on Debian and Ubuntu, install {missing}" if missing else ""
        raise ImportError(f"attnd.Engine cannot load: {error}{advice}") from None


def _describe(name: str, value: Any, torch: Any) -> tuple[Any, ...]:
    """A tensor as python/memory.h takes it."""
    if torch and isinstance(value, torch.Tensor) and _is_in_memory(value):
        code = _tensors.dtype_code(name, value.dtype)
        return value, code, value.data_ptr(), value.shape, value.stride()
    code, array = _tensors.as_array(name, value)
    return array, code


def _is_in_memory(tensor: Any) -> bool:
    return bool(tensor.is_cpu and not tensor.is_nested and not tensor.is_neg())


def _flag() -> bytearray | None:
    watcher = cancellation.get()
    return watcher.asked if watcher else None


class _LazyResult(Result[Any]):
    """Building the metrics takes longer than a small call, so that waits until they are read."""

    __slots__ = ("_measured",)

    def __init__(self, outputs: dict[str, Any], measured: bytes) -> None:
        self.output, self._measured = outputs.get("output"), measured
        self.lse, self.block_mask = outputs.get("lse"), outputs.get("block_mask")

    def __getattr__(self, name: str) -> Metrics:
        if name != "metrics":
            raise AttributeError(f"a Result has no {name}")
        self.metrics = Metrics.parse(json.loads(_module().report(self._measured)))
        return self.metrics

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self.output, self.metrics, self.lse, self.block_mask)


class _InProcess:
    """The link to libattn."""

    def __init__(self, *settings: str) -> None:
        self._settings = settings
        self.native = _module().Engine(*settings)
        for notice in self.native.notices():
            warnings.warn(f"attnd: {notice}", RuntimeWarning, stacklevel=3)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InProcess, self._settings

    def __deepcopy__(self, memo: object) -> _InProcess:
        return self  # as a client's copy reaches the same caches

    def close(self) -> None:
        pass

    def attend(self, cache: str | None, arguments: dict[str, Any]) -> Result[Any]:
        out, torch = arguments.pop("out", None), sys.modules.get("torch")
        kind = _tensors.torch_of(arguments.get("q"))
        tensors, options = split(arguments, cache is not None)
        for name, value in tensors.items():
            tensors[name] = _describe(name, value, torch)
        direct = isinstance(out, np.ndarray) or (_tensors.torch_of(out) and _is_in_memory(out))
        outputs = {"output": out} if direct else {}

        def place(name: str, dtype: str, shape: tuple[int, ...]) -> tuple[Any, ...]:
            if name in outputs:
                return _describe("out", out, torch)
            if not kind:
                outputs[name] = array = np.empty(shape, _DTYPE_NAMES[dtype])
                return array, dtype
            made = kind.empty(shape, dtype=getattr(kind, _DTYPE_NAMES[dtype]), device="cpu")
            outputs[name] = made
            return made, dtype, made.data_ptr(), shape, made.stride()

        team = kind.get_num_threads() if kind else 0
        measured = self.native.attend(cache, tensors, options, place, team, _flag())
        if kind and not arguments["q"].is_cpu:
            outputs = {name: each.to(arguments["q"].device) for name, each in outputs.items()}
        if direct and torch and isinstance(out, torch.Tensor) and not out.is_inference():
            torch.autograd.graph.increment_version(out)  # or autograd would use what it held before
        if out is not None and not direct:
            outputs["output"] = copy_out(outputs["output"], out)
        return _LazyResult(outputs, measured)

    def request(
        self,
        method: str,
        path: str,
        body: Sequence[Part] = (),
        accept: str = "*/*",
        retry: bool = True,
    ) -> memoryview:
        return memoryview(self._serve(method, *path.partition("?")[::2], b"".join(body)))

    def _serve(self, method: str, path: str, query: str, body: bytes) -> Any:
        match path.split("/")[1:]:
            case ["v1", "caches", *words]:
                name = unquote(words[0]) if words else ""
                sequence = int(words[2]) if len(words) > 2 else 0
                route = ["name", "sequences", "id", *words[3:]][: len(words)]
                return self.native.manage(" ".join([method, *route]), name, sequence, body, _flag())
            case ["v1", "diagnose"]:
                return self.native.diagnose(body, dict(parse_qsl(query)), _flag())
            case ["v1", "info"]:
                return self.native.info()
            case ["metrics"]:
                counters = self.native.counters().items()
                return "".join(f"attnd_{name} {value}\n" for name, value in counters).encode()
        return b""  # the probes


class Engine(Client):
    """A Client that needs no server. It computes on the caller's memory, and threads may share it.

    `threads` defaults to the cores that the process may use, and `cache_memory`, in bytes, to half
    of its memory. The caches live until the engine and all handles on them are gone.
    """

    _link: _InProcess

    def __init__(
        self, threads: int | None = None, cache_memory: int | None = None, backend: str = "auto"
    ) -> None:
        self.url = "attnd.Engine"
        self._link = _InProcess(str(threads or 0), str(cache_memory or 0), backend)

    def scaled_dot_product_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        output: torch.Tensor | None = None
        if attn_mask is None and not dropout_p and not options:
            output = self._link.native.sdpa(query, key, value, is_causal, scale, enable_gqa)
        if output is not None:
            return output
        return super().scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, **options
        )

    def close(self) -> None:
        """Deletes every cache."""
        for cache in self.caches():
            self.cache(cache.name).__exit__()


def nearest() -> Client:
    """The server that ATTND_URL names; or else an Engine; or, without one, the default server."""
    url = os.environ.get("ATTND_URL")
    if not url and importlib.util.find_spec("_attnd"):
        return Engine()
    return Client(url or "http://127.0.0.1:8080", api_key=os.environ.get("ATTND_API_KEY"))


def check(
    kernel: Callable[..., Any], features: Collection[str] | None = None, **settings: Any
) -> Report:
    """`Client.check`, on the nearest attnd."""
    return nearest().check(kernel, features, **settings)
