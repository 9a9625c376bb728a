"""The client."""

from __future__ import annotations

import functools
import importlib
import json
import os
import ssl
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from attnd import _streams, conformance
from attnd._calls import call_json, encode
from attnd._files import private_file
from attnd._link import Link, Operation, Part
from attnd._tensors import dtype_name
from attnd._transport import Transport
from attnd.cache import Cache, CacheInfo
from attnd.diagnosis import Diagnosis
from attnd.results import Result, Tensor

if TYPE_CHECKING:
    import torch


@functools.cache
def _sdpa() -> Any:
    """It imports PyTorch, and an import statement in each call would take a microsecond."""
    return importlib.import_module("attnd._sdpa")


class Client:
    """A connection to attnd, which threads may share.

    Tensors are NumPy arrays or PyTorch tensors, and come back like `q`, on its device.
    `timeout` bounds each wait on the socket, in seconds. A 503 is tried `retries` more times.
    A call whose reply is lost is sent again only if that is harmless, and otherwise raises
    ConnectionResetError. `api_key` is sent as a bearer token. An Engine may stand for the URL.
    """

    def __init__(
        self,
        url: str | Client = "http://127.0.0.1:8080",
        *,
        api_key: str | None = None,
        timeout: float | None = 660,
        connect_timeout: float | None = 10,
        retries: int = 5,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self.url: str = url.url if isinstance(url, Client) else url
        self._link: Link = (
            url._link
            if isinstance(url, Client)
            else Transport(url, api_key, timeout, connect_timeout, retries, ssl_context)
        )

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def attention(self, /, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Result[Tensor]:
        """Keyword arguments are the other tensors and the options of POST /v1/attention.

        `out` is a tensor that receives the output.
        """
        return self._link.attend(None, {"q": q, "k": k, "v": v, **arguments})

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
        """PyTorch's function of this name, for inference. Further keywords are attnd's options."""
        arguments, finish = _sdpa().translate(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
        computed = arguments and self._link.attend(None, arguments | options).output
        output: torch.Tensor = finish(computed)
        return output

    def diagnose(
        self,
        /,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        candidate: Tensor,
        *,
        html: str | Path | None = None,
        **arguments: Any,
    ) -> Diagnosis:
        """Judges a device's output. Takes `scores`, `probs` and all that `attention` takes.

        `html` names a file in which to save the report as a page.
        """
        tensors = {"q": q, "k": k, "v": v, "candidate": candidate}
        return self._diagnose(encode(tensors | arguments), {}, html)

    def diagnose_file(
        self, /, path: str | Path, *, html: str | Path | None = None, **options: object
    ) -> Diagnosis:
        """The same for a request in a file. The options override the file's."""
        return self._diagnose([Path(path).read_bytes()], options, html)

    def _diagnose(
        self, body: list[Part], options: dict[str, object], html: str | Path | None
    ) -> Diagnosis:
        options = options | {"return_html": True if html else None}
        given = {name: value for name, value in options.items() if value is not None}
        report = json.loads(bytes(self._link.call(Operation("run", "diagnose"), body, **given)))
        if html:
            Path(html).write_text(report.pop("html"), "utf-8")
        return Diagnosis.parse(report)

    def check(
        self,
        /,
        kernel: Callable[..., Any],
        features: Collection[str] | None = None,
        **settings: Any,
    ) -> conformance.Report:
        """Runs `kernel(q, k, v, **options)` through the conformance suite.

        `features` lists the options and tensors that it takes. docs/diagnosis.md has the settings.
        """
        return conformance.run(self, kernel, features, **settings)

    def create_cache(
        self,
        name: str,
        *,
        layers: int,
        kv_heads: int | Sequence[int],
        head_dim: int | Sequence[int],
        dtype: object,
        value_dim: int | Sequence[int] | None = None,
        ttl_s: float | None = None,
        **fields: Any,
    ) -> Cache:
        """Creates the cache, or joins it if it exists with this geometry.

        Further keywords are the other fields of docs/caches.md, such as `window` and `sketch`.
        """
        cache = self.cache(name)
        fields |= {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim}
        fields |= {"value_dim": value_dim, "dtype": dtype_name(dtype), "ttl_s": ttl_s}
        given = {field: value for field, value in fields.items() if value is not None}
        call_json(self._link, Operation("put", cache=name), given)
        return cache

    def cache(self, name: str) -> Cache:
        """A handle on an existing cache. It sends nothing."""
        return Cache(self._link, name)

    def caches(self) -> list[CacheInfo]:
        listing = call_json(self._link, Operation("get", "caches"))
        return [CacheInfo.parse(each) for each in listing["caches"]]

    def info(self) -> dict[str, Any]:
        return dict(json.loads(bytes(self._link.info())))

    def status(self) -> dict[str, Any]:
        """Recent load, memory, disk and caches, as GET /v1/status gives them."""
        return dict(json.loads(bytes(self._server("status").request("GET", "/v1/status"))))

    def tenants(self) -> list[dict[str, Any]]:
        """Each tenant's name, bytes, cache_limit and work done. It needs the operator's key."""
        reply = self._server("tenants").request("GET", "/v1/tenants")
        return list(json.loads(bytes(reply))["tenants"])

    def backup(self, file: str | os.PathLike[str] | BinaryIO) -> int:
        """Streams a tar of the data directory to a path or an open file, and gives its size.

        A backup that is cut off raises ConnectionResetError, and leaves a path as it was.
        """
        server = self._server("backup")
        if not isinstance(file, str | os.PathLike):
            return _streams.download_backup(server, file)
        with private_file(Path(file)) as opened:
            return _streams.download_backup(server, opened)

    def _server(self, purpose: str) -> Transport:
        if not isinstance(self._link, Transport):
            raise NotImplementedError(f"{purpose} needs a Client of one server")
        return self._link

    def metrics(self) -> str:
        """The server's counters, as Prometheus text."""
        return self._link.metrics()

    def healthy(self) -> bool:
        return self._link.probe("healthz")

    def ready(self) -> bool:
        return self._link.probe("readyz")
