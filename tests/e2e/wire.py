"""Plain HTTP against the server, with the official safetensors library for tensors."""

import json
import socket
from contextlib import closing
from dataclasses import dataclass
from email.message import Message
from urllib.parse import urlencode

import safetensors.torch
import torch

TINY = {"q": [[1, 0]], "k": [[1, 0], [0, 1]], "v": [[1, 2], [3, 4]]}


def strict(constant):
    raise ValueError(f"{constant} is not JSON")


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body, parse_constant=strict)

    @property
    def tensors(self):
        assert self.status == 200, self.body
        return safetensors.torch.load(self.body)

    @property
    def output(self):
        return self.tensors["output"]

    @property
    def metrics(self):
        return json.loads(self.headers["Attnd-Metrics"], parse_constant=strict)

    def error(self, status):
        assert self.status == status, self.body[:500]
        assert self.headers["Content-Type"] == "application/json"
        assert set(self.json["error"]) == {"code", "message", "field"}
        return self.json["error"]


def send(server, method, path, body=None, headers=None):
    if isinstance(body, dict):
        body = json.dumps(body)
    with closing(server.connect()) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def pack(tensors, metadata=None):
    copies = {name: t.contiguous().clone() for name, t in tensors.items() if t is not None}
    return safetensors.torch.save(copies, metadata)


def attend(server, tensors, path="/v1/attention", headers=None, **options):
    return send(server, "POST", f"{path}?{urlencode(options)}", pack(tensors), headers)


def raw(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def post_head(length, path="/v1/attention", extra=""):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{extra}\r\n"
    return head.encode()


def normal(batch, q_heads, kv_heads, queries, keys, width, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"q": (q_heads, queries), "k": (kv_heads, keys), "v": (kv_heads, keys)}
    return {
        name: torch.randn(batch, *shape, width, generator=generator).to(dtype)
        for name, shape in shapes.items()
    }


def endless():
    """A small body with a trillion query-key pairs."""
    return {name: torch.zeros(1 << 20, 1, dtype=torch.float16) for name in "qkv"}


def exact(tensors, **options):
    q, k, v = (tensors[name].double() for name in "qkv")
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def rel_l2(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


GEOMETRY = {"layers": 2, "kv_heads": 2, "head_dim": 12, "dtype": "f32"}


class Cache:
    def __init__(self, server, name, **geometry):
        self.server, self.path = server, f"/v1/caches/{name}"
        assert self.send("PUT", "", GEOMETRY | geometry).status == 200

    def send(self, method, path="", body=None):
        return send(self.server, method, self.path + path, body)

    def attend(self, tensors, **options):
        return attend(self.server, tensors, f"{self.path}/attention", **options)

    def lengths(self):
        return {each["id"]: each["lengths"] for each in self.send("GET").json["sequences"]}
