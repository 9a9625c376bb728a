"""FLASH_ATTN_EXT through ggml's CPU backend, against NumPy in f64."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ggml_cases import Op, causal, hiding, traces

from bench.llama.ggml import CACHE_TYPES, Graph, call, encode


@pytest.fixture(scope="module", autouse=True)
def _traced():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTND_GGML", "trace")
        patch.delenv("ATTND_GGML_OPTIONS", raising=False)
        yield


@pytest.fixture
def graph():
    with Graph(threads=2) as made:
        yield made


@pytest.fixture
def run(graph, capfd):
    """Computes the graph, checks these ops, and returns the traces of all."""

    def run(*ops):
        graph.compute()
        ran = traces(capfd.readouterr().err)
        assert len(ran) >= len(ops), "ggml computed it"
        assert all(trace["redone"] == "0" for trace in ran)
        for op in ops:
            op.check(graph)
        return ran

    return run


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("types", list(itertools.product(CACHE_TYPES, repeat=2)), ids="-".join)
def test_every_pair_of_cache_types(graph, run, types, queries):
    op = Op(queries, 1280, types=types, mask=causal(queries, 1201, 1280)).add_to(graph)
    (trace,) = run(op)
    assert (trace["keys"], trace["causal"]) == ("1201", "1")


def distances(queries, keys):
    return causal(queries, keys, keys) - abs(np.arange(keys - queries, keys)[:, None] - range(keys))


def scattered(*shape):
    return hiding(np.random.default_rng(1).random(shape) < 0.5)


FEATURES = {
    "no mask": lambda n: {},
    "sinks": lambda n: {"sinks": True, "mask": causal(n, 200, 256)},
    "softcap": lambda n: {"softcap": 1.5, "mask": causal(n, 200, 256)},
    "alibi": lambda n: {"max_bias": 8, "heads": (12, 3), "mask": distances(n, 256)},
    "alibi with softcap": lambda n: {"max_bias": 4, "softcap": 2, "mask": distances(n, 256)},
    "window": lambda n: {"mask": causal(n, 230, 256, window=100)},
    "a mask with holes": lambda n: {"mask": scattered(n, 256)},
    "a mask for each head": lambda n: {"mask": scattered(8, n, 256)},
    "a causal mask with a bias": lambda n: {"mask": causal(n, 200, 256) + np.arange(256) % 3},
    "nothing to see": lambda n: {"mask": np.full((n, 256), -np.inf)},
    "fewer keys than queries": lambda n: {"mask": causal(n, 2, 256)},
    "streams": lambda n: {
        "streams": 3,
        "mask": np.stack([causal(n, used, 256)[None] for used in (256, 70, 129)]),
    },
    "streams with one mask": lambda n: {"streams": 2, "mask": scattered(n, 256)},
    "latent attention": lambda n: {"heads": (16, 1), "widths": (576, 512), "latent": True},
    "unlike widths": lambda n: {"widths": (192, 128), "heads": (3, 3), "keys": 1100},
}


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
@pytest.mark.parametrize("queries", [1, 3, 70])
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature(graph, run, feature, queries, kind):
    run(Op(queries, types=(kind, kind), **FEATURES[feature](queries)).add_to(graph))


@pytest.mark.parametrize("widths", [(1, 1), (65, 67), (1024, 1024)])
def test_any_head_size(graph, run, widths):
    kinds = {1: ("f16", "f16"), 20: ("f32", "f16")}  # which both get f32 products
    ops = [Op(n, 100, widths=widths, types=kinds[n]).add_to(graph) for n in kinds]
    graph.compute()
    for op in ops:  # a row of one channel may cancel to nothing, so its error is absolute
        np.testing.assert_allclose(op.output(graph), op.exact(), rtol=0, atol=2**-17)
    assert len(run()) == 4


@pytest.mark.parametrize("kind", CACHE_TYPES)
@pytest.mark.parametrize("queries", [1, 40])
def test_a_unified_cache_lists_each_sequences_rows(graph, run, kind, queries):
    """In one run; in turns with another sequence; shuffled; and after a shared prefix."""
    lists = [
        np.arange(7, 1207),
        np.arange(0, 2000, 2),
        np.random.default_rng(2).permutation(2048)[:1280],
        np.r_[7:300, 1500:1600],
    ]
    rows = np.stack([np.pad(own, (0, 1280 - len(own)), constant_values=-1) for own in lists])
    mask = np.stack([causal(queries, len(own), 1280)[None] for own in lists])
    run(Op(queries, 2048, types=(kind, kind), streams=4, rows=rows, mask=mask).add_to(graph))


def test_padding_may_stand_anywhere_in_a_list_of_rows(graph, run):
    rows = np.r_[-1, 0:63, [-1] * 64, -1, 100:227][None]
    run(Op(rows=rows, mask=hiding(rows >= 0)).add_to(graph))


@pytest.mark.parametrize("kind", CACHE_TYPES)
@pytest.mark.parametrize("queries", [1, 40])
def test_hidden_cells_may_hold_anything(graph, run, kind, queries):
    mask = causal(queries, 1100, 1280)
    mask[:, 70:75] = -np.inf
    op = Op(queries, 1280, types=(kind, kind), mask=mask).add_to(graph)
    for tensor in op.tensors:
        graph.bytes(tensor).reshape(1280, -1)[np.r_[70:75, 1100:1280]] = 255  # NaN in every type
    run(op)


def test_layers_share_the_summary_of_a_mask_until_the_next_graph(graph, run):
    masks = causal(20, 200, 256), causal(20, 200, 256, window=50)
    tensors = [graph.tensor(mask, "f16") for mask in masks]
    ops = [Op(20, mask=masks[i % 2], seed=i).add_to(graph, tensors[i % 2]) for i in range(6)]
    counts = [int(trace["summaries"]) for trace in run(*ops)]
    assert [count - counts[0] for count in counts] == [0, 1, 1, 1, 1, 1]

    for op in ops:
        op.mask = causal(20, 250, 256, window=240)
        graph.bytes(op.mask_tensor)[:] = encode(op.mask, "f16").ravel()
    run(*ops)


def test_a_mask_that_a_node_overwrites_is_read_again(graph, run):
    before = Op(20, mask=causal(20, 100, 256)).add_to(graph)
    later = causal(20, 250, 256)
    graph.add(graph.op("cpy", graph.tensor(later, "f16"), before.mask_tensor))
    run(before, Op(20, mask=later).add_to(graph, before.mask_tensor))


def test_more_masks_than_are_kept(graph, run):
    first = [Op(5, mask=causal(5, 30 * i + 9, 256)).add_to(graph) for i in range(7)]
    run(*first, *(Op(5, mask=op.mask, seed=1).add_to(graph, op.mask_tensor) for op in first))


def test_contexts_on_several_threads_each_with_threads_of_its_own():
    def context(threads):
        with Graph(threads) as graph:
            sizes = (1, 2048), (50, 512)
            ops = [Op(n, keys, mask=causal(n, keys - threads, keys)) for n, keys in sizes]
            for op in ops:
                op.add_to(graph)
            for _ in range(3):
                graph.compute()
                for op in ops:
                    op.check(graph)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(context, [1, 2, 5, 3]))


def test_no_thread_is_started(graph, run):
    op = Op(50, 512).add_to(graph)
    run(op)
    before = len(os.listdir("/proc/self/task"))
    call("backend_cpu_set_n_threads", graph.backend, 9)
    run(op)
    assert len(os.listdir("/proc/self/task")) <= before + 7  # OpenMP keeps its own


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (Op(types=("q5_0", "q5_0")), "a type other than"),
        (Op(widths=(1056, 64)), "head size is above 1024"),
        (Op(mask=np.zeros((2, 1, 256))), "the mask repeats"),
    ],
)
def test_other_ops_stay_with_ggml_and_the_log_says_why(graph, capfd, op, reason):
    op.add_to(graph)
    graph.compute()
    log = capfd.readouterr().err
    assert reason in log
    assert not traces(log)
    assert 0 < abs(op.output(graph)).max() < 1


def test_attention_without_flash_is_reported(graph, capfd):
    scores, mask = (graph.tensor(np.zeros((4, 32)), kind) for kind in ("f32", "f16"))
    weights = graph.add(graph.op("soft_max_ext", scores, mask, 1, 0))
    graph.compute()
    assert "flash attention is off" in capfd.readouterr().err
    assert (graph.bytes(weights).view(np.float32) == 1 / 32).all()
