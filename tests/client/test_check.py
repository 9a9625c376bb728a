"""The conformance suite, on correct and on faulty kernels."""

import json
import re

import numpy as np
import pytest
import torch
from command import command

import attnd
from attnd.conformance import FEATURES
from attnd.conformance.suite import cases, essentials
from bench.bugs import known, score, tuning
from bench.bugs.kernel import Kernel, State, rounded
from bench.mutation import correct, mutants
from bench.mutation.score import as_function, verdicts

pytestmark = pytest.mark.native
TAKEN = [name for name in FEATURES if name not in ("block_mask", "block_size", "return_lse")]


def plain(kind):
    return lambda q, k, v, **options: kind()(q=q, k=k, v=v, **options)


def test_a_correct_kernel_passes_with_every_feature(engine):
    def ours(q, k, v, **options):
        result = engine.attention(q, k, v, **options)
        return result.output if result.lse is None else (result.output, result.lse)

    report = engine.check(ours, FEATURES, seconds=None)
    assert report
    assert (report.dtypes, report.skipped, report.rounding) == (["f32", "f16", "bf16"], [], [])
    assert report.cases_run > 500


def test_the_cases_are_seeded():
    assert cases(FEATURES, ["f32"], 1) == cases(FEATURES, ["f32"], 1) != cases(FEATURES, ["f32"], 2)


def test_a_pytorch_kernel_is_noticed_and_its_features_come_from_its_signature(capsys):
    def kernel(q, k, v, causal=False, scale=None):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=scale
        )

    report = attnd.check(kernel, dtypes=[torch.float32], groups=["shapes", "features"])
    assert report
    assert "attnd: case 1 of" in capsys.readouterr().err
    assert [note.partition(",")[0] for note in report.skipped] == [
        f"group size {n}" for n in (2, 3, 4, 7, 8, 16)
    ]


@pytest.mark.parametrize("page", [16, None])
def test_a_kernel_may_refuse_some_page_sizes_but_not_all(engine, page, tmp_path):
    def kernel(q, k, v, block_table=None, kv_lens=None):
        if block_table is not None and k.shape[2] != page:
            raise ValueError("not this page size")
        return plain(Kernel)(q, k, v, block_table=block_table, kv_lens=kv_lens)

    report = engine.check(kernel, dtypes=["f32"], groups=["pages", "edges"], folder=tmp_path)
    assert (report.passed, bool(report.failures)) == (bool(page), not page)


@pytest.mark.parametrize(
    ("kind", "group", "family"),
    [
        (known.StaleValueTile, "edges", "indexing"),
        (known.NoBatchOffset, "edges", "indexing"),
        (tuning.ScaleOfPaddedHead, "shapes", "scale"),
        (tuning.AlibiSignFlipped, "features", "bias"),
        (tuning.MergeDropsSinks, "logits", "normalisation"),
    ],
)
def test_a_faulty_kernel_fails_on_a_small_file(engine, tmp_path, kind, group, family):
    report = engine.check(plain(kind), TAKEN, dtypes=["f16"], groups=[group], folder=tmp_path)
    assert not report.passed
    failure = report.failures[0]
    assert (failure.cause.family, failure.cause.confirmed) == (family, True), report
    assert failure.path.stat().st_size < 40_000
    assert not engine.diagnose_file(failure.path).passed


class LosesKey64(Kernel):
    def visible(self, keys):
        return super().visible(keys) & (keys != 64)


def test_a_failure_is_shrunk_to_its_edge_and_its_weights_are_read(client, tmp_path):
    settings = {"folder": tmp_path, "html": tmp_path / "page.html"}
    report = client.check(plain(LosesKey64), dtypes=["f32"], groups=["edges"], **settings)
    assert "batch 1, heads 1/1, 1 query, 65 keys" in report.failures[0].case
    assert report.failures[0].cause.detail == "In every row, key 64 is dropped."
    page = settings["html"].read_text()
    assert "key 64 is dropped" in page
    assert not re.search(r"src=|href=|url\(|<script", page)
    too_little = re.findall(r"<rect x=(\d+) [^>]*hsl\(5,", page)
    columns = int(re.search(r"viewBox='0 0 (\d+)", page)[1])
    keys = int(re.search(r"keys 0 to (\d+) run right", page)[1]) + 1
    assert {*too_little} == {str(64 // -(-keys // columns))}


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("softcap_overflows", "out_of_range", "NaN or infinity once"),
        ("stale_split_merged", "stale_state", "depends on the call before"),
        ("mask_offset_wraps", "mask_misread", "offset 0, not 65536"),
        ("scales_lack_batch", "wrong_scale", "In sequence 1, the logits are multiplied"),
        ("merge_in_wrong_base", "wrong_merge", "exp(1.44 maximum + 1.44 log sum)"),
        ("pages_taken_as_adjacent", "keys_misplaced", "key"),
        ("page_tails_skipped", "keys_misplaced", "key"),
        ("recycled_pages_in_first_tile", "padding_leaks", "NaN in the padding of k"),
    ],
)
def test_experiments_confirm_a_cause(engine, name, cause, words):
    (bug,) = (each for each in known.BUGS + tuning.BUGS if each.name == name)
    report = score.check(engine, bug, seconds=None)
    assert score.outcome(bug, score.causes_of(report)) == (True, True, True, False), report
    assert report.failures[0].cause.name == cause, report
    assert words in report.failures[0].cause.detail


def test_a_head_size_is_tried_in_paged_decoding(engine, tmp_path):
    def kernel(q, k, v, block_table=None, kv_lens=None):
        output = plain(Kernel)(q, k, v, block_table=block_table, kv_lens=kv_lens)
        return output * (block_table is None or q.shape[2:] != (1, 32))

    report = engine.check(kernel, dtypes=["f32"], groups=["shapes"], folder=tmp_path)
    assert "head size 32" in report.failures[0].case


def test_extreme_logits_are_tried_in_paged_decoding(engine, tmp_path):
    class NoMaximumInPagedDecoding(Kernel):
        def step(self, state, s, v):
            if self.call.block_table is None or self.q_len > 1:
                return super().step(state, s, v)
            p = np.exp(s)
            return State(np.zeros_like(state.top), state.total + p.sum(), state.acc + p @ v)

    settings = {"dtypes": ["f32"], "groups": ["logits"], "folder": tmp_path}
    report = engine.check(plain(NoMaximumInPagedDecoding), ["block_table"], **settings)
    assert report.failures[0].cause.family == "range", report


def test_a_negative_scale_is_tried(engine, tmp_path):
    def kernel(q, k, v, scale=None):
        return plain(Kernel)(q, k, v, scale=scale and abs(scale))

    report = engine.check(kernel, dtypes=["f32"], groups=["features"], folder=tmp_path)
    assert (report.failures[0].cause.name, report.failures[0].cause.confirmed) == (
        "negative_scale",
        True,
    )


def test_nan_that_larger_sizes_cure_by_chance_is_not_confirmed_as_memory(engine, tmp_path):
    def kernel(q, k, v):
        output = plain(Kernel)(q, k, v)
        return output if k.shape[2] > 100 else output * np.nan

    cause = (
        engine.check(kernel, dtypes=["f32"], groups=["edges"], folder=tmp_path).failures[0].cause
    )
    assert not cause.confirmed, cause


def test_rounding_that_no_replay_knows_is_confirmed_and_placed(engine):
    def kernel(q, k, v):
        return plain(Kernel)(q, k, np.rint(v * 37) / np.float32(37))

    cause = engine.check(kernel, dtypes=["f32"], groups=["edges"]).failures[0].cause
    assert (cause.name, cause.confirmed) == ("rounding_noise", True)
    assert cause.detail.startswith("Too few bits are kept of v.")


@pytest.mark.parametrize("name", "qkv")
def test_a_wrong_stride_is_traced(engine, name):
    def kernel(q, k, v):
        tensors = {"q": q, "k": k, "v": v}
        x = tensors[name]
        rows = np.arange(x[..., 0].size).reshape(*x.shape[:3], 1)
        tensors[name] = x.take(rows * (x.shape[3] + 24) + np.arange(x.shape[3]), mode="wrap")
        return Kernel()(**tensors)

    cause = engine.check(kernel, dtypes=["f32"], groups=["edges"]).failures[0].cause
    assert (cause.name, cause.confirmed) == ("elements_misplaced", True), cause
    assert cause.detail.startswith(f"It reads {name}[")


def test_rounding_on_large_logits_passes_with_its_cause(engine):
    class RoundsQueries(Kernel):
        def product(self, q, k):
            return rounded(q * self.scale(), np.float16) @ k.T

    report = engine.check(plain(RoundsQueries), dtypes=["f16"], groups=["logits"])
    assert report
    assert report.warnings[0].cause.family == "rounding"


def test_a_fault_that_no_model_predicts_reads_as_a_guess(engine):
    def kernel(q, k, v):
        return plain(Kernel)(q, k, v) ** 3

    report = engine.check(kernel, dtypes=["f32"], groups=["edges"])
    assert not any(failure.cause.confirmed for failure in report.failures), report
    for text in repr(report), report.page():
        assert "A guess: " in text
        assert "Confirmed" not in text


def test_a_sample_of_mutants_is_caught(engine):
    found = [*verdicts(engine, mutants.mutants(held_out=False)[:24])]
    assert len(found) >= 8
    assert [str(mutant) for mutant, verdict in found if verdict == "missed"] == []


@pytest.mark.parametrize("kind", correct.KERNELS, ids=lambda kind: kind.__name__)
def test_correct_kernels_pass_at_the_ends_of_the_ranges(engine, kind):
    dtype = ["f32", "f16", "bf16"][correct.KERNELS.index(kind) % 3]
    groups = ["logits", "empty", "poison"]
    assert engine.check(as_function(kind()), TAKEN, dtypes=[dtype], groups=groups, seconds=None)


def test_poison_and_empty_rows_are_tried(engine):
    def naive(q, k, v, kv_lens=None):
        scores = q @ k.swapaxes(-1, -2) / np.float32(q.shape[-1] ** 0.5)
        if kv_lens is not None:
            scores = np.where(np.arange(k.shape[2]) < kv_lens[:, None, None, None], scores, -np.inf)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True) @ v

    report = engine.check(naive, dtypes=["f32"], groups=["poison", "empty"])
    found = {failure.group: failure.diagnosis.causes[0].name for failure in report.failures}
    assert found == {"poison": "padding_leaks", "empty": "empty_rows"}


def test_exceptions_and_wrong_shapes_are_failures(engine):
    def kernel(q, k, v):
        if k.shape[2] > 512:
            raise IndexError("too long")
        return plain(Kernel)(q, k, v)[:, :, :64]

    report = engine.check(kernel, dtypes=["f32"], groups=["edges"])
    assert sorted(failure.error[:32] for failure in report.failures) == [
        "The kernel raised IndexError: to",
        "The kernel's result is malformed",
    ]
    with pytest.raises(ValueError, match="plain call"):
        engine.check(lambda q, k, v: 1 / 0)
    with pytest.raises(ValueError, match="'casual', but may hold causal"):
        engine.check(kernel, ["casual"])


def test_a_kernel_does_not_pass_because_time_ran_out(engine):
    with pytest.warns(UserWarning, match="time ran out"):
        report = engine.check(plain(Kernel), ["causal"], seconds=1e-9)
    assert (report.passed, repr(report)[:13]) == (False, "TOO FEW CASES")
    first = essentials(cases(FEATURES, ["f32"], 0))
    assert {name for case in first for name in case.features} == {*FEATURES}


def test_the_command(server, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def mean(q, k, v):\n    return 0 * q + v.mean(2)[:, :, None]"
    )
    run = command(
        server, tmp_path, "check", "mine.py:mean", "--dtypes=f32", "--seconds=3", "--json"
    )
    assert (run.returncode, json.loads(run.stdout)["passed"]) == (1, False)
    assert command(server, tmp_path, "check", "mine.py:other").returncode == 2
