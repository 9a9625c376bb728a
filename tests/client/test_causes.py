"""Families, confirmation and severity; fp8 and lse; and whole models."""

import json
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from command import command

import attnd.capture
import attnd.layers
from bench import models
from bench.bugs import known, score, tuning
from bench.bugs.kernel import BF16, Kernel, normal, packed, paged, rounded

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def diagnose(client, kernel, inputs, seed=0):
    arguments = inputs(np.random.default_rng(seed))
    return client.diagnose(**arguments, candidate=kernel()(**arguments))


def confirmed(report):
    return {cause.name for cause in report.causes if cause.confirmed}


# One output leads to a guess of another family. `check` finds theirs.
MISJUDGED = {"scale_grows_each_tile", "unwritten_accumulator_times_zero", "accumulator_not_cleared"}


@pytest.mark.parametrize(
    "bug",
    [
        pytest.param(bug, id=bug.name, marks=[pytest.mark.native] * (i % 6 > 0))
        for i, bug in enumerate([*known.BUGS, *tuning.BUGS])
    ],
)
def test_reported_bugs_get_their_family(client, bug):
    report = score.diagnose(client, bug, bug.kernel)
    outcome = score.outcome(bug, report.causes)
    assert (outcome.right, outcome.misled) == (bug.name not in MISJUDGED, False), str(report)
    assert (report.severity == "rounding") == (report.causes[0].family == "rounding")
    assert score.diagnose(client, bug, Kernel).passed


def test_a_cause_that_is_not_confirmed_reads_as_a_guess(server, client, tmp_path):
    arguments = normal(64, 64)(np.random.default_rng(0))
    right = Kernel()(**arguments)
    for name, output, guess in ("a", right[..., ::-1].copy(), True), ("b", right + right, False):
        path = tmp_path / f"{name}.safetensors"
        path.write_bytes(b"".join(attnd._calls.encode(arguments | {"candidate": output})))
        report = client.diagnose_file(path, html=tmp_path / "page.html")
        assert report.causes[0].confirmed != guess
        assert report.causes[0].detail.startswith("A guess: ") == guess
        for text in str(report), (tmp_path / "page.html").read_text():
            assert ("A guess: " in text, "If so:" in text, "Fix:" in text) == (
                guess,
                guess,
                not guess,
            )
    table = command(server, tmp_path, "diagnose", ".").stdout
    assert "unexplained (a guess)" in table
    assert "output_gain (a guess)" not in table


class SecondPartLight(Kernel):
    def scores(self, q, keys):
        return super().scores(q, keys) + np.where(keys >= 384, np.log(0.4), 0)


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_the_keys_and_their_factor_are_named(client, dtype):
    report = diagnose(client, SecondPartLight, normal(8, 448, dtype=dtype))
    assert confirmed(report) == {"parts_misweighted"}
    assert re.search(r"keys 384 to 447 count 0\.(4|39\d|40\d) times", report.causes[0].detail)
    gains = report.keys["gains"]
    assert (report.keys["per_bin"], gains[28]) == (16, None)
    assert gains[26] / gains[3] == pytest.approx(0.4, abs=0.02)


def test_wrong_rows_are_traced_and_located(client):
    arguments = normal(200, 64, batch=2)(np.random.default_rng(0))
    output = Kernel()(**arguments)
    output[1, 2:, 63::64] = output[0, 0, 7]
    report = client.diagnose(**arguments, candidate=output)
    assert "holds the right answer for batch 0, head 0, row 7" in report.causes[0].detail
    assert report.where == (
        "6 of 1600 rows are wrong. Sequences: 1. Heads: 2 to 3. Positions: 63 + 64 n. "
        "Channels: all."
    )
    output = Kernel()(**arguments)
    output[..., 48:] = output[..., :16]
    report = client.diagnose(**arguments, candidate=output)
    assert (report.causes[0].family, report.where[-19:]) == ("indexing", "Channels: 48 to 63.")
    assert max(report.channels[:48]) < 0.01 < 1 < min(report.channels[48:])


def test_an_accumulator_that_was_never_cleared_is_garbage(client):
    arguments = normal(64, 300)(np.random.default_rng(0))
    output = Kernel()(**arguments)
    report = client.diagnose(**arguments, candidate=output + np.roll(output, 1, 1))
    assert report.causes[0].family == "garbage"


class ScaleOff(Kernel):
    def scale(self):
        return super().scale() * 1.2


class SinksLost(Kernel):
    def sink(self):
        return []


class SeesNext(Kernel):
    def positions(self):
        return super().positions() + 1


class RoundsScores(Kernel):
    def product(self, q, k):
        return rounded(super().product(q, k), BF16)


class SkipsTile(Kernel):
    def visible(self, keys):
        return super().visible(keys) & (keys // 32 != 1)


@pytest.mark.native
@pytest.mark.parametrize(
    ("first", "second", "dtype", "names"),
    [
        (ScaleOff, SinksLost, BF16, {"wrong_scale", "sinks_ignored"}),
        (SeesNext, ScaleOff, np.float16, {"causal_alignment", "wrong_scale"}),
        (SeesNext, RoundsScores, np.float16, {"causal_alignment", "scores_rounded"}),
        (SkipsTile, ScaleOff, BF16, {"wrong_keys", "wrong_scale"}),
    ],
)
def test_two_faults_are_both_found(client, first, second, dtype, names):
    inputs = normal(128, 128, dtype=dtype, causal=True, gain=2, sinks=np.full(4, 3, np.float32))
    report = diagnose(client, type("Both", (first, second), {}), inputs)
    assert (confirmed(report), report.severity) == (names, "fault"), str(report)


class LongSequenceOff(Kernel):
    def finish(self, state):
        return super().finish(state) * (1.03 if self.kv_len > 1000 else 1)


@pytest.mark.parametrize(
    "inputs",
    [
        packed(normal(202, 2050), [200, 2], [2, 2048]),
        paged(normal(2, 2048, batch=6), [2, 3, 2048, 1, 2, 2]),
    ],
)
@pytest.mark.native
def test_a_ragged_batch_is_judged_sequence_by_sequence(client, inputs):
    report = diagnose(client, LongSequenceOff, inputs)
    assert report.accuracy.rel_l2 < 3 * report.noise_floor
    assert (report.verdict, report.severity) == ("fail", "fault")
    assert diagnose(client, Kernel, inputs).severity == "none"


@pytest.mark.native
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("narrow", [BF16, np.float16])
def test_a_correct_kernel_that_rounds_more_has_no_fault(client, dtype, narrow):
    class Sloppy(Kernel):
        tile = 32

        def product(self, q, k):
            return rounded(rounded(q * np.float32(self.scale() * 1.3), narrow) @ k.T / 1.3, narrow)

        def step(self, state, s, v):
            return type(state)(*(rounded(x, narrow) for x in super().step(state, s, v)))

    for seed, sizes in enumerate([(1, 700), (70, 70), (9, 200)]):
        report = diagnose(client, Sloppy, normal(*sizes, dtype=dtype, gain=1 + 2 * seed), seed)
        assert report.severity in ("none", "rounding"), str(report)


class RoundsLse(Kernel):
    def finish(self, state):
        lse = state.top + np.log(state.total)
        return state.acc * np.exp(state.top - rounded(lse, BF16))


def truncated(x):
    return (np.asarray(x, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


class Truncates(Kernel):
    def weigh(self, p, v):
        return truncated(p) @ v

    def finish(self, state):
        return truncated(super().finish(state))


class KeysInE5m2(Kernel):
    def product(self, q, k):
        return super().product(q, rounded(k, E5M2))


@pytest.mark.native
@pytest.mark.parametrize(("kernel", "gain"), [(RoundsLse, 7), (Truncates, 1), (KeysInE5m2, 1)])
def test_unusual_rounding_is_no_fault(client, kernel, gain):
    for seed in range(3):
        arguments = normal(64, 300, gain=gain)(np.random.default_rng(seed))
        arguments["v"] += 2
        report = client.diagnose(**arguments, candidate=kernel()(**arguments))
        assert report.severity != "fault", str(report)


def test_a_mask_that_is_too_weak_is_a_fault_of_visibility(client):
    class Weak(Kernel):
        def scores(self, q, keys):
            return self.product(q, self.load(self.call.k, keys)) - 5 * ~self.visible(keys)

    report = diagnose(client, Weak, normal(200, 200, causal=True))
    assert [cause.family for cause in report.causes if cause.confirmed] == ["visibility"], str(
        report
    )


def test_an_error_that_only_8_bits_could_make_is_not_excused(client):
    class Drops(Kernel):
        def finish(self, state):
            output = super().finish(state)
            return output * (
                1 + 0.035 * np.random.default_rng(self.h).standard_normal(output.shape)
            )

    assert diagnose(client, Drops, normal(64, 300, dtype=np.float32)).severity == "fault"


@pytest.mark.native
def test_scores_that_round_the_other_way_now_and_then_are_no_second_fault(client):
    class Flips(Kernel):
        def product(self, q, k):
            nudge = np.where(np.arange(len(k)) % 16 == 5, 0.3, 0).astype(np.float32)
            return rounded(q @ k.T + nudge, np.float16) * self.scale()

    for seed in range(6):
        arguments = normal(1, 700, heads=(2, 2), dtype=np.float16)(np.random.default_rng(seed))
        arguments["q"][..., 0] = arguments["k"][..., 0] = 40
        report = client.diagnose(**arguments, candidate=Flips()(**arguments))
        assert report.severity == "rounding", str(report)


@pytest.mark.parametrize("fp8", [E4M3, E5M2])
@pytest.mark.parametrize("shape", [(), (2,), (3, 2), (3, 2, 90, 1)])
def test_a_correct_fp8_kernel_passes(client, fp8, shape):
    class Narrow(Kernel):
        def weigh(self, p, v):
            return rounded(p * 256, fp8) / 256 @ v

    rng, given, wide = np.random.default_rng(0), {}, {}
    for name in "qkv":
        given[name] = (rng.standard_normal((3, 2, 90, 64)) * 30).astype(fp8)
        given[f"{name}_scale"] = scale = rng.uniform(0.02, 0.05, shape).astype(np.float32)
        factor = scale if len(shape) == 4 else scale[..., None, None]
        wide[name] = given[name].astype(np.float32) * factor
    output = Narrow()(**wide, causal=True).astype(BF16)
    assert client.diagnose(**given, candidate=output, causal=True).passed
    assert client.diagnose(**given, candidate=output).causes[0].name == "causal_unrequested"
    with pytest.raises(attnd.InvalidRequest, match="only a diagnosis"):
        client.attention(*(given[name] for name in "qkv"))
    with pytest.raises(attnd.InvalidRequest, match=r"k_scale has shape \[7\]"):
        client.diagnose(**given | {"k_scale": np.ones(7)}, candidate=output)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_number_is_read_exactly(client, fp8):
    v = torch.arange(256, dtype=torch.uint8).view(fp8)[None]
    report = client.diagnose(torch.ones(1, 1), torch.ones(1, 1), v, v.double() * 2, v_scale=2)
    assert (report.passed, report.accuracy.max_abs) == (True, 0)


def test_the_lse_is_judged_too(client):
    arguments = normal(40, 90, causal=True)(np.random.default_rng(0))
    result = client.attention(**arguments, return_lse=True)
    arguments["candidate"] = result.output
    assert client.diagnose(**arguments, lse=result.lse).lse["verdict"] == "pass"
    report = client.diagnose(**arguments, lse=result.lse / np.log(2))
    assert (report.verdict, report.severity, confirmed(report)) == ("fail", "fault", {"wrong_lse"})
    assert "base 2" in report.causes[0].detail
    assert not client.diagnose(**arguments, lse=result.lse + 1).causes[0].confirmed


TINY = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = TINY | {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32}


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**GROUPED),
        transformers.Gemma2Config(**GROUPED, sliding_window=5, attn_logit_softcapping=0.5),
        transformers.BloomConfig(**TINY),
        transformers.BertConfig(**TINY),
        transformers.GPTJConfig(**TINY, rotary_dim=8),
        transformers.MPNetConfig(**TINY),
    ],
    ids=lambda config: config.model_type,
)
def test_eager_attention_is_captured(client, config):
    config.initializer_range = 0.2
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    mask = (torch.arange(20) < torch.tensor([[20], [14]])).long()
    with torch.no_grad(), attnd.capture.record() as calls:
        model(torch.randint(4, 99, (2, 20)), attention_mask=mask)
    report = attnd.layers.diagnose_calls(client, calls)
    assert (len(report.layers), report.passed) == (2, True), str(report)


@pytest.mark.native
def test_one_command_diagnoses_a_model(server, tmp_path):
    flags = ["--dtype=bfloat16", "--attention=eager", "--json", "--html=page.html"]
    run = command(server, tmp_path, "model", models.GPT2, *flags)
    report = json.loads(run.stdout)
    wrong = [layer for layer in report["layers"] if layer["verdict"] == "fail"]
    assert (run.returncode, len(report["layers"]), report["first_wrong"]) == (
        1,
        12,
        wrong[0]["name"],
    )
    assert {(each["severity"], each["causes"][0]["name"]) for each in wrong} == {
        ("rounding", "scores_rounded")
    }
    assert (tmp_path / "page.html").read_text().count("<iframe") == len(wrong)


@pytest.fixture
def folder(tmp_path):
    for number in range(12):
        arguments = normal(64, 448)(np.random.default_rng(number))
        output = (SecondPartLight if number in (2, 10) else Kernel)()(**arguments)
        parts = attnd._calls.encode(arguments | {"candidate": output})
        (tmp_path / f"<b>{number}.safetensors").write_bytes(b"".join(parts))
    return tmp_path


@pytest.mark.native
def test_a_folder_is_diagnosed_in_the_order_of_its_numbers(server, folder):
    run = command(server, folder, "diagnose", ".")
    assert run.returncode == 1
    assert "2 of 12 layers are wrong, and the first is <b>2.safetensors" in run.stdout


@pytest.mark.browser
@pytest.mark.native
def test_the_pages_in_a_browser(server, folder):
    def render(name, expression):
        command(server, folder, "diagnose", name, "--html=page.html")
        page = folder / "page.html"
        page.write_text(
            f"{page.read_text()}<script>document.title=JSON.stringify({expression})</script>"
        )
        flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
        flags.append(f"--user-data-dir={folder}/profile")
        dom = subprocess.check_output(["chromium", *flags, page.as_uri()], text=True)
        return json.loads(re.search("<title>(.*?)</title>", dom)[1])

    heights = render(
        "<b>2.safetensors", "[keys, channels].map(e => [...e.children].map(i => i.offsetHeight))"
    )
    assert [*map(len, heights)] == [28, 64]
    assert 0 < max(heights[0][24:]) < min(heights[0][:24]) / 2
    probe = "[first.rowIndex, first.cells[0].innerText.length, "
    probe += "document.querySelectorAll('details[open]').length]"
    assert render(".", probe) == [3, len("<b>2.safetensors"), 1]
