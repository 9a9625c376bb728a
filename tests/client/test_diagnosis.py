"""Diagnosis, against faulty kernels that were written apart from it."""

import json
import re
import subprocess
from collections import Counter

import faulty
import pytest
import torch
import transformers
from command import command
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention as sdpa
from wire import TINY, exact, normal, rel_l2, send

import attnd.capture
from bench import models
from bench.launch import Server


@pytest.fixture(scope="module")
def layers():
    """GPT-2's, and those of a random model that has grouped heads and RoPE."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=97, num_hidden_layers=4, intermediate_size=64, initializer_range=0.08, **sizes
    )
    torch.manual_seed(0)
    with torch.no_grad(), attnd.capture.record() as calls:
        transformers.LlamaModel(config).eval()(torch.randint(97, (1, 256)), use_cache=False)
    return [*models.capture(models.GPT2, 256), *calls.values()]


def diagnose(client, case, candidate, **more):
    return client.diagnose(case.q, case.k, case.v, candidate, **case.options, **more)


def error_of(client, case, candidate):
    wide = {"precision": "f64", "out_dtype": "f64", "verify": "none"}
    right = client.attention(case.q, case.k, case.v, **case.options, **wide).output
    return rel_l2(candidate, right)


@pytest.mark.native
def test_the_right_cause_comes_first(client, layers):
    """Every seed counts. A case may pass only if its fault does next to nothing to its inputs."""
    counts = Counter()
    for number, fault in enumerate(faulty.KNOWN):
        for seed in range(10000 * number, 10000 * number + 20):
            case, rng = faulty.seeded(seed, layers)
            candidate = fault(case, rng)[2]
            report = diagnose(client, case, candidate)
            if report.passed:
                error = error_of(client, case, candidate)
                assert error == pytest.approx(report.accuracy.rel_l2, rel=1e-6), seed
                assert error <= 5 * report.noise_floor, seed
            else:
                counts[fault.__name__, report.causes[0].name] += 1
    print(*(f"{fault} -> {cause}: {n}" for (fault, cause), n in counts.items()), sep="\n")
    right = {fault.__name__: counts[fault.__name__, fault.__name__] for fault in faulty.KNOWN}
    assert min(right.values()) > 0, right
    assert sum(right.values()) >= 0.95 * counts.total(), counts


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", faulty.KNOWN, ids=lambda fault: fault.__name__)
def test_the_blame_lands_on_the_faulty_stage(client, fault, seed):
    blamed = {
        "sum_rounded": "softmax",
        "no_max_subtraction": "softmax",
        "approximate_exp": "softmax",
        "sinks_ignored": "softmax",
        "padding_attended": "softmax",
        "output_gain": "output",
    }
    tensors = normal(1, 4, 2, 150, 150, 48)
    tensors["q"][..., 0], tensors["k"][..., 0] = 30, -30  # logits near -130, where exp gives 0
    case = faulty.Case(**tensors, options={"causal": True})
    scores, probs, output = fault(case, faulty.seeded(seed, [])[1])
    report = diagnose(client, case, output, scores=scores, probs=probs)
    failed = [name for name, stage in report.stages.items() if stage.verdict == "fail"]
    assert failed[0] == blamed.get(fault.__name__, "scores")
    assert len(failed) == 1 or fault is faulty.gqa_interleaved  # which reads the wrong values too
    assert report.causes[0].name == fault.__name__


@pytest.mark.native
def test_correct_kernels_raise_no_alarm(client, layers):
    with Server("--backend=openblas") as other, attnd.Client(other.url) as blas:
        for seed in range(60):
            case, _ = faulty.seeded(seed, layers)
            if seed % 10 == 0:
                case.q, case.k, case.v = case.q.double(), case.k.double(), case.v.double()
            tensors = case.q, case.k, case.v
            fused = sdpa(*tensors, is_causal=case.options["causal"], enable_gqa=True)
            ours = [c.attention(*tensors, **case.options).output for c in (client, blas)]
            for candidate in (fused, fused.double(), *ours):
                report = diagnose(client, case, candidate)
                assert (report.verdict, report.causes) == ("pass", []), (seed, str(report))


@pytest.mark.native
def test_foreign_faults_are_unexplained_and_located(client, layers):
    right = 0
    for seed in range(60):
        case, rng = faulty.seeded(seed, layers)
        head, output = faulty.foreign(case, rng)
        report = diagnose(client, case, output)
        located = head in (None, max(report.heads, key=lambda each: each.rel_l2).head)
        right += report.causes[0].name == "unexplained" and located
    print(f"{right} of 60 foreign faults are unexplained and located")
    assert right >= 0.9 * 60


def test_a_gain_fails_though_its_pcc_is_perfect(client):
    tensors = normal(1, 2, 2, 64, 64, 32, torch.bfloat16)
    output = sdpa(*tensors.values())
    report = client.diagnose(**tensors, candidate=output * 1.04)
    assert (report.verdict, report.causes[0].name) == ("fail", "output_gain")
    assert report.accuracy.pcc > 0.9999
    assert report.accuracy.gain == pytest.approx(1.04, abs=1e-3)
    assert client.diagnose(**tensors, candidate=output).passed
    assert not client.diagnose(**tensors, candidate=output, min_pcc=1 - 1e-9).passed


def test_a_tiny_gain_is_printed_in_full(client):
    tensors = normal(1, 2, 2, 64, 64, 32)
    report = client.diagnose(**tensors, candidate=exact(tensors).float() * 1.00002)
    assert "is 1.00002 times" in report.causes[0].detail


@pytest.mark.parametrize("dtype", faulty.HALVES)
def test_half_tensors_that_were_saved_as_f32_keep_their_floor(client, dtype):
    tensors = normal(1, 2, 2, 64, 64, 32, dtype)
    output = sdpa(*tensors.values())
    widened = {name: tensor.float() for name, tensor in tensors.items()}
    report = client.diagnose(**widened, candidate=output.float())
    assert report.passed
    assert report.noise_floor == client.diagnose(**tensors, candidate=output).noise_floor
    assert not client.diagnose(**widened, candidate=sdpa(*widened.values()) * 1.0001).passed


def test_one_bad_row_among_many_fails(client):
    tensors = normal(1, 16, 16, 512, 64, 8, torch.bfloat16)
    output = sdpa(*tensors.values())
    output[0, 5, 300] *= 1.3
    report = client.diagnose(**tensors, candidate=output)
    assert report.accuracy.rel_l2 < 3 * report.noise_floor
    assert (report.verdict, report.worst_rows[0].head, report.worst_rows[0].row) == ("fail", 5, 300)


def test_rows_under_a_finite_mask_do_not_raise_the_floor(client):
    tensors = normal(1, 2, 2, 128, 128, 16)
    mask = -1e9 * ~(torch.ones(128, 128).tril().bool() & (torch.arange(128) >= 16))
    output = sdpa(*tensors.values(), mask)
    assert client.diagnose(**tensors, candidate=output, mask=mask, min_pcc=0.999999).passed
    assert (
        client.diagnose(**tensors, candidate=1.01 * output, mask=mask).causes[0].name
        == "output_gain"
    )


def test_terms_that_cancel_raise_no_alarm(client):
    for seed in range(300):
        tensors = normal(1, 1, 1, 1, 8, 1, seed=seed)
        assert client.diagnose(**tensors, candidate=sdpa(*tensors.values())).passed, seed


def test_capture_sees_inside_multihead_attention(client):
    x = torch.ones(5, 1, 16).cumsum(0)
    with attnd.capture.record() as calls:
        torch.nn.MultiheadAttention(16, 2).eval()(x, x, x, need_weights=False)
    assert client.diagnose(**calls[0].arguments(), candidate=calls[0].output).passed


def test_pcc_against_a_constant_is_null(client):
    tensors = normal(1, 1, 1, 9, 9, 4)
    report = client.diagnose(tensors["q"], tensors["k"], torch.ones(9, 4), tensors["v"])
    assert (report.accuracy.pcc, report.verdict) == (None, "fail")


def test_a_bad_request_is_named(server):
    assert send(server, "POST", "/v1/diagnose", TINY).error(400)["field"] == "candidate"
    body = TINY | {"candidate": [[1, 2]], "scores": [[1, 2, 3]]}
    assert (
        "must be [1, 1, 1, 2]" in send(server, "POST", "/v1/diagnose", body).error(400)["message"]
    )


@pytest.fixture
def phi2_file(tmp_path):
    """The kind of drop that phi-2 shows on accelerators."""
    q, k, v = normal(1, 8, 8, 256, 256, 80).values()
    q[..., :4] += 25  # logits reach 300
    k[..., :4] += 25
    q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
    with attnd.capture.record() as calls:
        sdpa(q, k, v, is_causal=True)
    calls[0].save(tmp_path / "good.safetensors")
    scores = ((q @ k.mT) * 80**-0.5).masked_fill(torch.ones(256, 256).triu(1) > 0, -torch.inf)
    calls[0].output = scores.softmax(-1) @ v
    calls[0].save(tmp_path / "bad.safetensors")
    return tmp_path / "bad.safetensors"


def test_the_phi2_drop_is_explained(client, phi2_file):
    report = client.diagnose_file(phi2_file)
    tensors = load_file(phi2_file)
    assert report.accuracy.pcc == pytest.approx(
        models.pcc(tensors["candidate"], exact(tensors, is_causal=True))
    )
    assert (report.causes[0].name, report.causes[0].explains) == (
        "scores_rounded",
        pytest.approx(1, abs=0.01),
    )
    assert "bf16 both before and after" in report.causes[0].detail
    assert {each["channel"] for each in report.inputs["outlier_channels"]["k"]} == {0, 1, 2, 3}
    assert report.inputs["rows_overflowing_exp"] == 8 * 256
    assert report.inputs["logit_min"] > 88


def test_the_command_gates_ci(server, phi2_file):
    def run(*arguments):
        return command(server, phi2_file.parent, "diagnose", *arguments)

    bad = run("bad.safetensors", "--html", "page.html", "min_pcc=0.99")
    assert (bad.returncode, bad.stdout[:4]) == (1, "FAIL")
    assert "scores_rounded" in (phi2_file.parent / "page.html").read_text()
    assert run("good.safetensors").returncode == 0
    for arguments in (["missing"], ["good.safetensors", "colour=red"], ["page.html"]):
        result = run(*arguments)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.browser
@pytest.mark.native
def test_the_page_in_a_browser(client, phi2_file):
    page = phi2_file.with_name("page.html")
    client.diagnose_file(phi2_file, html=page)
    assert not re.search(r"src=|href=|url\(|<script", page.read_text())
    probe = """<script>const cells = [...document.querySelectorAll('#heat td')];
        document.title = JSON.stringify([verdict.innerText, causes.firstElementChild.innerText,
            cells.length,
            cells.every(c => c.offsetWidth > 3 && c.offsetHeight > 8 && c.style.background),
            document.documentElement.scrollWidth <= innerWidth])</script>"""
    page.write_text(page.read_text() + probe)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={page.parent}/profile",
    ]
    dom = subprocess.check_output(["chromium", *flags, "--dump-dom", page.as_uri()], text=True)
    verdict, cause, cells, painted, fits = json.loads(re.search("<title>(.*)</title>", dom)[1])
    assert (verdict, cells, painted, fits) == ("fail", 8 * 64, True, True)
    assert cause.startswith("scores_rounded explains")
