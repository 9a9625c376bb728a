"""The connector's scheduler and worker, called as vLLM calls them, against a real server."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
from loopback import until

from attnd.vllm.scheduler import ConnectorScheduler
from attnd.vllm.store import Store
from attnd.vllm.worker import ConnectorWorker

PAGE = 64
PAGES = [1, 2, 3, 4, 5, 6, 7]  # for a request's three chunks and its rest


def request(name, **fields):
    plain = {"lora_request": None, "mm_features": [], "prompt_embeds": None, "pooling_params": None}
    plain |= {"all_token_ids": [*range(400)], "num_tokens": 400, "num_computed_tokens": 399}
    plain |= {"cache_salt": None, "skip_reading_prefix_cache": False}
    return SimpleNamespace(request_id=name, **plain | fields)


class Engine:
    def __init__(self, client, folder):
        started = time.time_ns()
        self.model = SimpleNamespace(model=str(folder), model_weights="", revision=None)
        self.store = Store(client, [str(folder), 0], PAGE)
        self.scheduler = ConnectorScheduler([self.store], str(folder), started)
        self.worker = ConnectorWorker(lambda _: self.store, self.model, started)
        with torch.inference_mode():  # as vLLM makes them
            self.worker.layers = [torch.randn(8, 2, PAGE, 8) for _ in range(2)]

    def step(self, finished=()):
        transfers = self.scheduler.take_transfers()
        self.worker.start_loads(transfers)
        self.worker.start_saves(transfers)
        return self.worker.progress(finished)

    def wait(self, finished=()):
        """Steps until a transfer ends."""
        steps = [self.step(finished)]
        until(lambda: steps[-1].saved or steps[-1].loaded or steps.append(self.step()))
        return steps[-1]

    def admit(self, each, pages=PAGES):
        found = self.scheduler.match(each, 0)
        self.scheduler.allocated(each, pages, found)
        return found

    def finish(self, each, pages=PAGES):
        if saving := self.scheduler.finished(each, pages, True):
            assert self.wait([each.request_id]).saved == {each.request_id}
        return saving


@pytest.fixture
def engines(client, tmp_path):
    """The first has saved a request."""
    (tmp_path / "model.safetensors").touch()
    first, second = Engine(client, tmp_path), Engine(client, tmp_path)
    assert first.finish(request("first"))
    yield first, second
    first.store.clear()


def test_a_load_runs_beside_the_steps(engines, monkeypatch):
    (first, second), release = engines, threading.Event()
    load = second.store.load
    monkeypatch.setattr(second.store, "load", lambda *each: release.wait() and load(*each))
    assert second.admit(request("a")) == 384
    assert not second.step().loaded
    release.set()
    progress = second.wait()
    assert (progress.loaded, progress.unfilled_pages, progress.restarted) == ({"a"}, set(), set())
    for ours, theirs in zip(second.worker.layers, first.worker.layers, strict=True):
        assert ours[1:7].equal(theirs[1:7])


def test_a_request_whose_load_failed_is_computed_and_not_saved(engines):
    (first, second), failing = engines, request("a")
    assert second.admit(failing) == 384
    first.store.clear()
    assert first.finish(request("short", num_computed_tokens=128))
    progress = second.wait()
    assert (progress.loaded, progress.unfilled_pages) == ({"a"}, {3, 4, 5, 6})
    assert second.admit(failing) == 0  # or it might never run
    second.finish(failing)
    assert first.admit(request("b")) == 128


def test_a_window_starts_afresh_after_a_failed_load_and_leaves_the_null_page_alone(engines):
    (first, second), pages = engines, [0, 0, 0, 4, 5, 6, 7]
    null = second.worker.layers[0][0].clone()
    second.admit(request("a"), pages)
    assert not second.wait().restarted
    assert second.worker.layers[0][0].equal(null)
    assert second.worker.layers[0][4:7].equal(first.worker.layers[0][4:7])
    assert not second.finish(request("a"), pages)

    second.admit(request("b"), pages)
    first.store.clear()
    progress = second.wait()
    assert (progress.restarted, progress.unfilled_pages) == ({"b"}, {4, 5, 6})


def test_a_request_that_is_aborted_in_mid_load_is_reported_once(engines):
    _, second = engines
    second.admit(request("a"))
    assert not second.scheduler.finished(request("a"), PAGES, False)
    assert second.wait(["a"]).loaded == {"a"}
    assert not second.step().loaded


@pytest.mark.parametrize(
    "extra",
    [
        {"lora_request": object()},
        {"mm_features": [object()]},
        {"prompt_embeds": torch.ones(400, 2)},
        {"pooling_params": SimpleNamespace(extra_kwargs={"compressed_token_type_ids": 3})},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_more_than_tokens_is_neither_loaded_nor_saved(engines, extra):
    assert engines[1].admit(request("a", **extra)) == 0
    assert not engines[1].finish(request("a", **extra))


def test_after_a_reset_an_engine_finds_only_what_it_has_computed_since(engines):
    first, second = engines
    running, queued = request("running", cache_salt="a"), request("queued", cache_salt="b")
    second.admit(running)
    assert second.scheduler.finished(queued, PAGES, True)
    second.scheduler.reset()
    assert second.wait().saved == {"queued"}
    assert not second.finish(running)
    for engine in engines:
        for each in (request("a"), running, queued):
            assert engine.scheduler.match(each, 0) == 0

    assert first.finish(request("old weights"))
    assert second.admit(request("b")) == 0
    assert second.finish(request("new weights", cache_salt="c"))
    assert [each.scheduler.match(request("c", cache_salt="c"), 0) for each in engines] == [0, 384]


@pytest.mark.parametrize("reload", ["in place", "from elsewhere"])
def test_reloaded_weights_move_nothing_until_a_reset(engines, tmp_path, reload):
    first, second = engines
    if reload == "in place":
        time.sleep(0.02)  # for the kernel's coarse clock
        (tmp_path / "model.safetensors").write_text("new")
    else:
        second.model.model = "org/other"
    second.admit(request("a"))
    assert second.wait().unfilled_pages == {1, 2, 3, 4, 5, 6}
    second.finish(request("b", cache_salt="b"))
    assert first.admit(request("b", cache_salt="b")) == 0

    second.scheduler.reset()
    second.finish(request("c"))
    assert second.admit(request("d")) == 384
    assert not second.wait().unfilled_pages
