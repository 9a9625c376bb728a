"""ggml's own cases, in which the CPU backend is held against its reference implementation."""

import re

from ggml_cases import traces

from bench.llama.ggml import BUILD
from bench.llama.models import run

# The lean build is too slow for all. These have every type, feature and class of case.
SOME = r"hsk=6[45],.*nr23=\[1,1\],kv=(113|128),nb=[1-3],|hsk=65|hs=64,.*nb=1,|hsk=576.*kv=113,nb=1,"


def test_ggmls_own_cases_pass():
    command = BUILD / "bin/test-backend-ops", "-b", "CPU", "-o", "FLASH_ATTN_EXT"
    only = ("-p", SOME) if BUILD.name == "lean" else ()
    log = run(*command, *only, env={"ATTND_GGML": "trace", "ATTND_GGML_OPTIONS": ""})
    passed, cases = map(int, re.findall(r"(\d+)/(\d+) tests passed", log)[0])
    ours, reasons = len(traces(log)), re.findall("ggml computes attention, because (.*)", log)
    print(f"{passed} of {cases} cases passed, and {ours} of them ran on attnd.")
    for reason in sorted(set(reasons)):
        print(f"{reasons.count(reason)} stayed with ggml, because {reason}.")
    assert passed == cases == ours + len(reasons)
    assert ours > cases / 3
    assert all(re.search("a type other than|the mask repeats", reason) for reason in reasons)
