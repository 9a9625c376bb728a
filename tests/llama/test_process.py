"""What a process does once: reading the environment, logging, and allocating."""

import json
import os
import subprocess
import sys

import pytest
from ggml_cases import traces

from bench.llama.ggml import ROOT

START = """
import ctypes, sys
import numpy as np
from ggml_cases import *
from bench.llama.ggml import Graph, encode
graph = Graph(threads=2)
"""
THREE_LAYERS = """
ops = [Op(seed=i).add_to(graph) for i in range(3)]
graph.compute()
for op in ops:
    assert abs(op.output(graph) - op.exact()).max() < 1e-3
"""


def python(code, status=0, **env):
    clean = {name: value for name, value in os.environ.items() if "ATTND_GGML" not in name}
    path = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/llama", "OPENBLAS_NUM_THREADS": "1"}
    command = sys.executable, "-c", START + code
    done = subprocess.run(command, env=clean | path | env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert not done.stdout
    return done.stderr


def test_it_is_on_by_default_and_says_so_once():
    (line,) = python(THREE_LAYERS).splitlines()
    assert line.startswith("attnd: flash attention runs on attnd")


def test_it_can_be_turned_off_and_says_so_once():
    log = python(THREE_LAYERS, ATTND_GGML="0", ATTND_GGML_OPTIONS="not read")
    assert log == "attnd: ggml computes attention, because ATTND_GGML is 0\n"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ATTND_GGML", "off", "must be 0, 1 or trace"),
        ("ATTND_GGML_OPTIONS", "sparse=xattention", "must be a JSON object"),
        ("ATTND_GGML_OPTIONS", "[]", "must be a JSON object"),
        ("ATTND_GGML_OPTIONS", '{"causal": true}', "'causal' is not one of backend, precision"),
        ("ATTND_GGML_OPTIONS", '{"sparse": "sketch"}', "use xattention"),
        ("ATTND_GGML_OPTIONS", '{"precision": "f8"}', "precision"),
        ("ATTND_GGML_OPTIONS", '{"sparse_threshold": 2}', "at most 1"),
        ("ATTND_GGML_OPTIONS", '{"backend": "cuda"}', "this CPU runs"),
    ],
)
def test_a_wrong_setting_stops_the_program_with_the_cause(name, value, cause):
    assert cause in python("", status=1, **{name: value})


def traced(code, **options):
    return traces(python(code, ATTND_GGML="trace", ATTND_GGML_OPTIONS=json.dumps(options)))


@pytest.mark.parametrize(
    ("options", "kernel"), [({"backend": "openblas"}, "sgemm"), ({"precision": "f64"}, "f64")]
)
def test_options_choose_the_kernel(options, kernel):
    code = """
distances = causal(20, 256, 256) - np.arange(256) % 7
op = Op(20, types=("q8_0", "q4_0"), mask=distances, max_bias=8).add_to(graph)
graph.compute()
np.testing.assert_allclose(op.output(graph), op.exact(), atol=1e-5)
"""
    (trace,) = traced(code, **options)
    assert kernel in trace["kernel"]


def test_xattention_thins_causal_prompts_and_nothing_else():
    code = """
sizes = (256, None), (1, None), (256, 1500)
prompt, *others = [Op(n, 2048, mask=causal(n, 2000, 2048, w)).add_to(graph) for n, w in sizes]
graph.compute()
assert np.corrcoef(prompt.output(graph).ravel(), prompt.exact().ravel())[0, 1] > 0.8
for op in others:
    op.check(graph)
"""
    blocks = [t["blocks"] for t in traced(code, sparse="xattention", sparse_threshold=0.8)]
    computed, total = map(int, blocks[0].split("/"))
    assert 0.7 < computed / total < 0.9  # random data spreads its weight evenly


def test_steps_allocate_nothing_while_the_context_grows():
    code = """
process = ctypes.CDLL(None)
counting, allocations = (ctypes.c_int.in_dll(process, n) for n in ("counting", "allocations"))
masks = [graph.tensor(causal(1, 1, 8192), "f16") for _ in range(2)]
for kind, mask in zip(("f16", "q8_0"), masks):
    Op(1, 8192, types=(kind, kind), mask=True, max_bias=8, sinks=True).add_to(graph, mask)
counting.value = 1
graph.compute()
assert allocations.value > 0, "the counter does not work"
allocations.value = 0
for used in range(2, 8192, 97):
    for mask, window in zip(masks, (None, 3000)):
        graph.bytes(mask)[:] = encode(causal(1, used, 8192, window), "f16").ravel()
    graph.compute()
assert allocations.value == 0, allocations.value
"""
    python(code, LD_PRELOAD=str(ROOT / os.environ["ATTND_ALLOCATION_COUNTER"]))
