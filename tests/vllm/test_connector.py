"""A real vLLM gives transformers' tokens, whatever befalls the server or the weights."""

import http.client
import http.server
import json
import signal
import subprocess
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
import torch
import transformers
from driver import Vllm, connector
from loopback import until

import attnd
from bench import vllm_setup
from bench.launch import Server

TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "initializer_range": 0.2, "max_position_embeddings": 2048}
TINY |= {"pad_token_id": None, "eos_token_id": None}


def make_model(folder, seed, config=None):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config or transformers.LlamaConfig(**TINY)
    )
    model.save_pretrained(folder)
    return model.eval()


def make_prompts(seed):
    """Two that share three chunks, so that one would find the other's pages in vLLM's own cache."""
    tokens = torch.randint(512, [450], generator=torch.Generator().manual_seed(seed)).tolist()
    return [tokens[:400], tokens[:390] + tokens[400:]]


def greedy(model, prompts):
    return [
        model.generate(torch.tensor([prompt]), max_new_tokens=4 + 7 * i)[0, len(prompt) :].tolist()
        for i, prompt in enumerate(prompts)
    ]


class Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        gate = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.command == "GET":  # an export, which only a load makes
            gate.before_export()
        with suppress(OSError), closing(gate.attnd.connect()) as upstream:
            upstream.request(self.command, self.path, body)
            reply = upstream.getresponse()
            content = reply.read()
            self.send_response_only(reply.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = relay


class Gate(http.server.ThreadingHTTPServer):
    """A proxy that lets `spared` chunks be loaded, and then does `fault` to the server."""

    def __init__(self, stack):
        super().__init__(("127.0.0.1", 0), Relay)
        self.url, self._stack = f"http://127.0.0.1:{self.server_port}", stack
        self.attnd = stack.enter_context(Server())
        self.fault, self.spared, self._lock = None, 0, threading.Lock()

    def before_export(self):
        with self._lock:
            self.spared -= 1
            if self.fault and self.spared < 0:
                self.fault(self.attnd)
                self.fault = None

    def heal(self):
        if self.attnd.process.poll() is None:
            self.attnd.process.send_signal(signal.SIGCONT)
        else:
            self.attnd = self._stack.enter_context(Server())


def stall(server):
    server.process.send_signal(signal.SIGSTOP)


def evict(server):
    with attnd.Client(server.url) as client:
        for cache in client.caches():
            client.cache(cache.name).delete()


def die(server):
    server.process.kill()
    server.process.wait()


@pytest.fixture(scope="module")
def gate():
    with ExitStack() as stack, Gate(stack) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.heal()
        running.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return make_model(folder, 0)


@pytest.fixture(scope="module")
def engine(gate, folder, model):
    with Vllm(folder, kv_transfer_config=connector(gate.url, timeout=3)) as running:
        yield running


def forget(engine, **arguments):
    """Empties vLLM's own cache, which it does once every save has ended."""
    until(lambda: engine.call("reset_prefix_cache", **arguments))


def check(engine, prompts, expected):
    """Gives how many of the first prompt's tokens were to be loaded."""
    forget(engine)
    tokens, found = zip(*engine.generate(prompts), strict=True)
    assert [*tokens] == expected
    return found[0]


@pytest.mark.parametrize(
    ("fault", "spared"),
    [(evict, 0), (evict, 3), (stall, 0), (die, 1)],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_failed_load_spoils_no_answer_and_no_chunk(engine, gate, model, fault, spared):
    prompts = make_prompts(sum(fault.__name__.encode()) + spared)
    expected = greedy(model, prompts)
    assert check(engine, prompts, expected) == 0
    assert check(engine, prompts, expected) == 384

    recoveries = engine.log().count("Recovered from KV load failure")
    gate.fault, gate.spared = fault, spared
    check(engine, prompts, expected)
    assert engine.log().count("Recovered from KV load failure") > recoveries
    forget(engine)
    gate.heal()
    if fault is evict:
        assert attnd.Client(gate.attnd.url).caches() == []  # nothing was saved

    # Whatever is on the server now is right, and the connector comes back to it.
    def loads_again():
        before = engine.log().count("Recovered from KV load failure")
        found = check(engine, prompts, expected)
        return found == 384 and engine.log().count("Recovered from KV load failure") == before

    until(loads_again)
    fresh = make_prompts(1000 + sum(fault.__name__.encode()) + spared)
    prompts, expected = fresh, greedy(model, fresh)
    until(loads_again)


def test_new_weights_load_no_old_pages(gate, tmp_path):
    old, new = (make_model(tmp_path / name, seed) for seed, name in enumerate(["old", "new"], 1))
    prompts = make_prompts(0)
    before, after = greedy(old, prompts), greedy(new, prompts)
    assert before != after
    with Vllm(tmp_path / "old", kv_transfer_config=connector(gate.url)) as engine:
        assert [check(engine, prompts, before) for _ in range(2)] == [0, 384]
        path = {"weights_path": str(tmp_path / "new")}
        engine.call("collective_rpc", method="reload_weights", kwargs=path)
        check(engine, prompts, after)  # the connector has not been told
        assert "may have changed" in engine.log()
        forget(engine, reset_connector=True)
        assert [check(engine, prompts, after) for _ in range(2)] == [0, 384]


def test_vllms_own_settings_are_told_apart(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 256, **factors}
    phi = transformers.Phi3Config(
        **TINY, original_max_position_embeddings=256, rope_parameters=rope
    )
    for name, seed in (("phi", 0), ("copy", 0), ("tuned", 1)):
        make_model(tmp_path / name, seed, phi)
    script = Path(__file__).with_name("identities.py")
    output = subprocess.check_output(
        [vllm_setup.PYTHON, script], cwd=tmp_path, env=vllm_setup.environment(False), text=True
    )
    found = json.loads(output.split("\nREPORT")[1].splitlines()[0])
    assert found.pop("copy") == found.pop("other scheduling") == found["phi"]
    assert [found.pop(name) for name in ("bucket", "unresolved", "dummy")] == [None] * 3
    assert None not in found.values()
    assert len(set(found.values())) == len(found) == 7
