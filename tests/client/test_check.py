"""The conformance suite, on correct and on faulty kernels."""

import json

import numpy as np
import pytest
import torch
from command import command

import attnd
from attnd.conformance import FEATURES, cases
from bench.bugs import known, tuning
from bench.bugs.kernel import Kernel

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
    assert [note[:12] for note in report.skipped] == [f"group size {n}" for n in (2, 3, 4, 8)]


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
    failure = max(report.failures, key=lambda each: each.count)
    assert failure.diagnosis.causes[0].family == family
    assert failure.path.stat().st_size < 40_000
    assert not engine.diagnose_file(failure.path).passed


class LosesKey64(Kernel):
    def visible(self, keys):
        return super().visible(keys) & (keys != 64)


def test_a_failure_is_shrunk_to_its_edge_and_its_weights_are_read(client, tmp_path):
    report = client.check(plain(LosesKey64), dtypes=["f32"], groups=["edges"], folder=tmp_path)
    assert "batch 1, heads 1/1, 1 queries, 65 keys" in report.failures[0].case
    assert "key 64 has weight 0," in report.failures[0].weights
    assert report.failures[0].weights.endswith("Keys out of line: 64.")


def test_poison_and_empty_rows_are_tried(engine):
    def naive(q, k, v, kv_lens=None):
        scores = q @ k.swapaxes(-1, -2) / np.float32(q.shape[-1] ** 0.5)
        if kv_lens is not None:
            scores = np.where(np.arange(k.shape[2]) < kv_lens[:, None, None, None], scores, -np.inf)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True) @ v

    report = engine.check(naive, dtypes=["f32"])
    found = {failure.group: failure.diagnosis.causes[0].name for failure in report.failures}
    assert found == {"poison": "hidden_memory_leaks", "empty": "empty_rows"}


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
    first = attnd.conformance.essentials(cases(FEATURES, ["f32"], 0))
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
