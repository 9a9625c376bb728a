"""GPT-2 under llama.cpp's own programs, with our attention and with ggml's."""

import json
import os
import re
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest
from ggml_cases import traces

from bench.llama import models
from bench.llama.ggml import BUILD, CACHE_TYPES


@pytest.fixture(scope="module")
def gpt2():
    return models.converted("openai-community/gpt2")


@pytest.mark.parametrize("kind", CACHE_TYPES)
def test_perplexity_is_within_a_thousandth_of_ggmls(gpt2, kind):
    flags = "-ctk", kind, "-ctv", kind
    chunks = 32 if kind.startswith("q") else 4  # rounding to few bits is noise, which averages out
    ours, log = models.perplexity(gpt2, 512, chunks, *flags, env={"ATTND_GGML": "1"})
    stock, _ = models.perplexity(gpt2, 512, chunks, *flags, env={"ATTND_GGML": "0"})
    print(f"{kind}: {ours} against ggml's {stock}, a difference of {ours / stock - 1:+.3%}")
    assert log.count("attnd: ") == log.count("runs on attnd") == 1
    assert ours == pytest.approx(stock, rel=1e-3)


@contextmanager
def serving(model, log, mode, *flags):
    """Gives a function that completes prompts."""
    command = BUILD / "bin/llama-server", "-m", model, "--host", "127.0.0.1", "--port", "0", *flags
    with log.open("w") as file:
        env = os.environ | {"ATTND_GGML": mode}
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
    try:
        while not (found := re.search(r"listening on (http://127.0.0.1:\d+)", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)

        def complete(prompt, tokens):
            body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
            request = json.dumps(body | {"n_probs": 2}).encode()
            with urllib.request.urlopen(f"{found[1]}/completion", request, timeout=600) as reply:
                return json.load(reply)

        yield complete
    finally:
        process.terminate()
        process.wait()


def test_the_server_uses_it_with_no_flag(gpt2, tmp_path):
    with serving(gpt2, tmp_path / "log", "") as complete:
        assert complete("One, two, three,", 2)["content"] == " four,"
    (line,) = re.findall("attnd: .*", (tmp_path / "log").read_text())
    assert "runs on attnd" in line


def assert_same_answer(ours, stock):
    """Rounding may settle a tie the other way, and the two answers then part."""
    steps = zip(ours["completion_probabilities"], stock["completion_probabilities"], strict=True)
    for same, (own, other) in enumerate(steps):
        assert own["logprob"] == pytest.approx(other["logprob"], abs=0.02)
        if own["id"] != other["id"]:
            assert own["id"] == other["top_logprobs"][1]["id"]
            return same
    return len(ours["completion_probabilities"])


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_four_slots_a_reused_prompt_and_a_context_shift(gpt2, tmp_path, cache):
    """A slot holds 256 tokens of a split cache, and all 1024 of a unified one."""
    words, answers = models.text().split(), {}
    prompts = [" ".join(words[start : start + 40 + start // 100]) for start in range(0, 4000, 1000)]
    room = 1024 if cache == "--kv-unified" else 256
    flags = "-np", "4", "-c", "1024", "--context-shift", cache
    for mode in "trace", "0":
        with serving(gpt2, tmp_path / mode, mode, *flags) as complete:
            together = complete(prompts, 16)
            reused = complete(prompts[0] + together[0]["content"] + " That is,", 16)
            shifted = complete([1000 + i % 37 for i in range(room - 8)], 24)
        assert len({answer["id_slot"] for answer in together}) == 4
        assert reused["timings"]["cache_n"] > 40
        assert shifted["tokens_evaluated"] + shifted["tokens_predicted"] > room
        answers[mode] = [*together, reused, shifted]
    same = list(map(assert_same_answer, answers["trace"], answers["0"]))
    print(f"Tokens that are the same in each answer: {same}")
    assert same[-1] == 24

    log = (tmp_path / "trace").read_text()
    assert "ggml computes attention" not in log
    assert any(trace["queries"] == "4" for trace in traces(log))
