"""attnd.Engine as a guest in a Python process, and PyTorch's calls on it."""

import asyncio
import copy
import importlib
import multiprocessing
import pickle
import signal
import threading
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import attnd
import attnd.engine
import attnd.pytorch

pytestmark = pytest.mark.native
GEOMETRY = {"layers": 2, "kv_heads": 2, "head_dim": 16, "dtype": "f16"}


def tensors(tokens=130, dtype=np.float32):
    return np.random.default_rng(0).standard_normal((3, 1, 2, tokens, 16)).astype(dtype)


def endless():
    """Hours of work in a few bytes."""
    return [np.broadcast_to(np.ones(64, np.float32), (1, 64, 1 << 18, 64))] * 2


def attempt(call, *args, **kwargs):
    try:
        return call(*args, **kwargs)
    except attnd.AttndError as error:
        return type(error), error.status, error.code, error.field, error.message[:30]


def story(client):
    q, k, v = tensors()
    with client.create_cache("story", **GEOMETRY) as cache:
        for layer in range(2):
            yield cache.attention(q, k, v, layer=layer, position=0, causal=True).output.tobytes()
        yield cache.fork(0, 1, 100), cache.publish(0, [*range(130)])
        yield cache.match(new := cache.new_sequence(), [*range(129)])
        yield cache.delete_sequence(new), cache.import_sequence(5, file := cache.export_sequence(1))
        yield file, cache.info(), [each.name for each in client.caches() if each.name == "story"]
        yield attempt(cache.write, k, v, position=131)
        yield attempt(cache.write, k * 1e9, v, position=0), cache.info().lengths
        yield attempt(cache.fork, 0, 1)
        yield attempt(cache.export_sequence, 77)
        yield attempt(cache.import_sequence, 6, b"nonsense")
        yield attempt(cache.save, 0)[:3]
        yield attempt(client.create_cache, "story", **GEOMETRY | {"layers": 3})
    yield attempt(cache.info)
    yield attempt(client.create_cache, "a b", **GEOMETRY)
    for bad in {"casual": True}, {"causal": "maybe"}, {"scale": float("inf")}, {"attn_mask": q}:
        yield attempt(client.attention, q, k, v, **bad)
    yield attempt(client.attention, q[None], k, v)
    yield attempt(client.attention, q, k[..., :8], v)
    yield attempt(client.attention, q[:, :, :0], k, v)[:4]
    result = client.attention(q, k, v, causal=np.True_, out_dtype=torch.float16, return_lse=True)
    yield result.output.tobytes(), result.lse.tobytes(), result.metrics.accuracy
    yield client.diagnose(q, k, v, result.output)
    yield client.healthy(), client.ready(), client.info()["kernels"]
    yield "\nattnd_cache_bytes " in client.metrics()


def test_an_engine_answers_as_a_server_does(client):
    for ours, theirs in zip(story(attnd.Engine()), story(client), strict=True):
        assert ours == theirs


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_views_are_read_and_written_in_place(engine, dtype):
    fused = np.ones((1, 4096, 3, 4, 64), dtype)
    fused.flags.writeable = False
    q, k, v = (fused[:, :, i].swapaxes(1, 2) for i in range(3))
    out = np.zeros((1, 4096, 4, 64), dtype).swapaxes(1, 2)
    tracemalloc.start()
    engine.attention(q, k, v, out=out, causal=True, window_left=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 1).all()
    assert peak < out.nbytes / 10
    huge = endless()[0]  # 4 GiB, were it copied
    assert (engine.attention(huge[:, :, :1], huge, huge, kv_lens=[99]).output == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        engine.attention(q, k, v, out=q)
    with pytest.raises(attnd.InvalidRequest, match="share memory"):
        engine.attention(*torch.ones(3, 4, 8), out=torch.ones(8).expand(4, 8))


def test_results_and_engines_can_be_copied(engine):
    result = pickle.loads(pickle.dumps(engine.attention(*tensors())))
    assert type(result) is attnd.Result
    assert result.metrics.accuracy.rel_l2 < 1e-6
    engine.create_cache("kept", **GEOMETRY)
    assert [each.name for each in copy.deepcopy(engine).caches()] == ["kept"]
    assert [each.name for each in attnd.Client(engine).caches()] == ["kept"]
    assert pickle.loads(pickle.dumps(engine)).caches() == []


def test_caches_obey_the_limit_and_expire():
    engine = attnd.Engine(cache_memory=1 << 20)
    cache = engine.create_cache("brief", ttl_s=0.2, **GEOMETRY)
    with pytest.raises(attnd.CacheFull):
        cache.write(*tensors(1 << 14)[1:], position=0)
    time.sleep(0.3)
    assert engine.caches() == []
    with pytest.raises(attnd.InvalidRequest, match="threads"):
        attnd.Engine(-1)


def slow_call(engine, **options):
    keys = endless()
    return engine.attention(keys[0][:, :, :4096], *keys, **options)


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("threads", [1, 3])
def test_a_signal_stops_a_call_and_other_threads_run_meanwhile(threads):
    engine, main = attnd.Engine(threads), threading.get_ident()
    threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        slow_call(engine, timeout_ms=60_000)
    assert engine.attention(*tensors()).metrics.accuracy.rel_l2 < 1e-6


def test_a_deadline_and_a_cancelled_task_stop_a_call(engine):
    with pytest.raises(attnd.AttndError, match="deadline"):
        slow_call(engine, timeout_ms=20)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(slow_call(attnd.AsyncClient(engine)), 0.1)

    asyncio.run(main())
    child = multiprocessing.get_context("fork").Process()
    child.start()  # which waits for every call under way
    child.join()
    assert child.exitcode == 0


def test_a_forked_child_has_the_caches_and_its_own_threads(engine):
    q, k, v = map(torch.from_numpy, tensors(2000))
    cache = engine.create_cache("inherited", **GEOMETRY)
    expected = cache.attention(q, k, v, position=0).output.numpy()
    running = threading.Event()

    def write_forever():
        while not running.is_set():
            cache.write(k, v, position=0)

    def in_child():
        assert (cache.attention(q, k, v, position=0).output.numpy() == expected).all()

    writer = threading.Thread(target=write_forever)
    writer.start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
            child.start()
            child.join(60)
            assert child.exitcode == 0
    finally:
        running.set()
        writer.join()


def test_threads_share_an_engine_and_pytorchs_team(engine):
    q, k, v = map(torch.from_numpy, tensors(700))
    expected, found = engine.attention(*tensors(700)).output, []
    threads = [
        threading.Thread(target=lambda: found.extend(engine.attention(q, k, v) for _ in range(20)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [(result.output.numpy() == expected).all() for result in found] == [True] * 80


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ModuleNotFoundError("_attnd"), "pip install ."),
        (ImportError("libhwloc.so.15: cannot open shared object file"), "install libhwloc15"),
    ],
)
def test_a_missing_library_is_named(monkeypatch, error, words):
    def fail(name):
        raise error

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(ImportError, match=words):
        attnd.engine._module.__wrapped__()


def test_plain_calls_of_sdpa_and_those_that_only_look_plain(engine):
    q, k, v = torch.randn(3, 2, 9, 4, 16).transpose(2, 3)
    negated = torch.complex(q, q).conj().imag
    for tensors, options in (
        ((q, k, v), {"is_causal": True, "scale": 0.3}),
        ((q[:, :, :1].expand(-1, -1, 5, -1), k[:, :2], v[:, :2]), {"enable_gqa": True, "scale": 2}),
        ((q, k[:1], v[:1]), {}),
        ((negated, k.mT.contiguous().mT, v), {}),
        ((q.mT.contiguous().mT, k, v), {}),
        ((q, k[:, :, :0], v[:, :, :0]), {}),
    ):
        torch.testing.assert_close(
            engine.scaled_dot_product_attention(*tensors, **options),
            F.scaled_dot_product_attention(*tensors, **options),
        )
    with torch.autocast("cpu"):
        assert engine.scaled_dot_product_attention(q, k, v).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="enable_gqa"):
        engine.scaled_dot_product_attention(q, k[:, :2], v[:, :2])
    with pytest.raises(NotImplementedError, match="gradients"):
        engine.scaled_dot_product_attention(q.clone().requires_grad_(), k, v)


def tokens_seen(client):
    return float(client.metrics().split("\nattnd_tokens_total ")[1].split()[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_existing_calls_run_on_attnd(anywhere, compiled):
    def layer(q, k, v, mask):
        grouped = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return grouped + F.scaled_dot_product_attention(q, q, q, attn_mask=mask, scale=0.3)

    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    inputs = torch.randn(2, 4, 9, 16), *torch.randn(2, 2, 2, 9, 16), torch.randn(9, 9)
    before = tokens_seen(anywhere)
    with attnd.pytorch.offload(anywhere):
        output = run(*inputs)
    torch.testing.assert_close(output, layer(*inputs))
    assert tokens_seen(anywhere) - before == 2 * 2 * 9


def test_modules_run_on_attnd_and_training_is_refused(engine):
    module, x = torch.nn.TransformerEncoderLayer(32, 4, 32, batch_first=True), torch.randn(2, 7, 32)
    with attnd.pytorch.offload(engine):
        with pytest.raises(NotImplementedError, match="dropout"):
            module(x)
        with pytest.raises(NotImplementedError, match="no_grad"):
            module.eval()(x)
        with torch.no_grad():
            output = module(x)
    torch.testing.assert_close(output, module(x))
    assert tokens_seen(engine) == 14


def test_offload_changes_nothing_for_other_threads(engine):
    module, x, seen = torch.nn.MultiheadAttention(8, 2).eval(), torch.ones(3, 8), []

    class Spy(attnd.Engine):
        def scaled_dot_product_attention(self, *args):
            seen.append(F.scaled_dot_product_attention)
            return super().scaled_dot_product_attention(*args)

    with torch.no_grad(), attnd.pytorch.offload(Spy(1)):
        module(x, x, x, need_weights=False)
    assert seen == [F.scaled_dot_product_attention]


@pytest.mark.parametrize("options", [{}, {"softmax": "fast"}])
def test_an_offloaded_output_has_pytorchs_strides(anywhere, options):
    q = torch.randn(2, 9, 4, 16).transpose(1, 2)
    with attnd.pytorch.offload(anywhere, **options):
        output = F.scaled_dot_product_attention(q, q, q)
    assert output.stride() == F.scaled_dot_product_attention(q, q, q).stride()


def test_autograd_notices_that_out_was_overwritten(anywhere):
    weight, out = torch.ones(4, 8, requires_grad=True), torch.zeros(4, 8)
    loss = (weight * out).sum()
    anywhere.attention(*torch.ones(3, 4, 8), out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "shapes", [[(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)], [(5, 8), (3, 1, 2, 7, 8), (2, 7, 8)]]
)
def test_the_operator_meets_pytorchs_contract(shapes):
    tensors = tuple(map(torch.randn, shapes))
    results = torch.library.opcheck(torch.ops.attnd.attention, tensors, {"enable_gqa": True})
    assert set(results.values()) == {"SUCCESS"}
