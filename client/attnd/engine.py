"""attnd in this process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from attnd import _tensors
from attnd._calls import copy_out, split
from attnd._link import LazyResult, Operation, Part, cancellation
from attnd.client import Client
from attnd.conformance import Report
from attnd.errors import InvalidRequest
from attnd.results import Result

if TYPE_CHECKING:
    import torch

_PACKAGES = {
    "libopenblas": "libopenblas0",
    "libhwloc": "libhwloc15",
    "libjansson": "libjansson4",
    "libnettle": "libnettle8",
    "libsqlite3": "libsqlite3-0",
    "libxxhash": "libxxhash0",
    "libcurl": "libcurl3-gnutls",
    "libexpat": "libexpat1",
}
_LEAST_DATA_LIMIT = 1 << 20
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
    if torch and isinstance(value, torch.Tensor) and _tensors.is_in_memory(value):
        code = _tensors.dtype_code(name, value.dtype)
        return value, code, value.data_ptr(), value.shape, value.stride()
    code, array = _tensors.as_array(name, value)
    return array, code


def prepare(**arguments: Any) -> object:
    """Part of a call, which python/pages.c reads once for many. It keeps its tensors' memory."""
    tensors, options = split(arguments, False)
    torch = sys.modules["torch"]
    described = {name: _describe(name, each.detach(), torch) for name, each in tensors.items()}
    return _module().prepare(described, options)


def _invalid(field: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"{field} {problem}", 400, "invalid_request", field)


def _flag() -> bytearray | None:
    watcher = cancellation.get()
    return watcher.asked if watcher else None


def _report(measured: bytes) -> str:
    return str(_module().report(measured))


class _InProcess:
    """The link to the service in this process."""

    def __init__(self, settings: tuple[str, ...], data_dir: bytes = b"", limit: int = 0) -> None:
        self._settings, self.has_data_dir = settings, bool(data_dir)
        self.native = _module().Engine(*settings, data_dir, limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InProcess, (self._settings,), self.has_data_dir or None

    def __setstate__(self, has_data_dir: bool) -> None:
        """The directory stays the original's, and the copy must not seem to keep caches in it."""
        self.has_data_dir = has_data_dir
        self.native.close()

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
        direct = isinstance(out, np.ndarray) or (
            _tensors.torch_of(out) and _tensors.is_in_memory(out)
        )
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
        return LazyResult.of(outputs, measured, _report)

    def call(self, operation: Operation, body: Sequence[Part] = (), /, **options: object) -> Part:
        verb, name, cache, sequence = operation
        target = cache, None if sequence is None else str(sequence)
        arguments = tuple((key, str(value)) for key, value in options.items()) if options else ()
        reply: bytes = self.native.call(verb, name, *target, b"".join(body), arguments, _flag())
        return reply

    def info(self) -> Part:
        return bytes(self.native.info())

    def metrics(self) -> str:
        return "".join(f"attnd_{name} {value}\n" for name, value in self.native.counters().items())

    def probe(self, name: str) -> bool:
        return True


class Engine(Client):
    """A Client that needs no server. It computes on the caller's memory, and threads may share it.

    `threads` defaults to the cores that the process may use, and `cache_memory`, in bytes, to half
    of its memory. `data_dir` keeps the caches through restarts and beyond memory, as the server's
    --data-dir does, in at most `data_limit` bytes. Without it, they end with the engine.
    """

    _link: _InProcess

    def __init__(
        self,
        threads: int | None = None,
        cache_memory: int | None = None,
        backend: str = "auto",
        *,
        data_dir: str | os.PathLike[str] | None = None,
        data_limit: int | None = None,
    ) -> None:
        if data_dir == "":
            raise _invalid("data_dir", "is empty, but must name a directory")
        if data_limit is not None and data_dir is None:
            raise _invalid("data_limit", "needs data_dir")
        if data_limit is not None and (
            isinstance(data_limit, str) or not _LEAST_DATA_LIMIT <= data_limit < 1 << 63
        ):
            rule = f"a number of bytes, at least {_LEAST_DATA_LIMIT}"
            raise _invalid("data_limit", f"is {data_limit!r}, but must be {rule}")
        self.url = "attnd.Engine"
        self._link = _InProcess(
            (str(threads or 0), str(cache_memory or 0), backend),
            b"" if data_dir is None else os.fsencode(Path(data_dir).expanduser().absolute()),
            int(data_limit or 0),
        )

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
        """Saves the caches and lets go of the data directory. Without one, it deletes them."""
        if self._link.has_data_dir:
            self._link.native.close()
            return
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
