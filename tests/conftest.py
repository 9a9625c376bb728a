import pytest

import attnd
from bench.launch import Server


@pytest.fixture(scope="session")
def server():
    with Server() as running:
        yield running


@pytest.fixture
def client(server):
    with attnd.Client(server.url) as connected:
        yield connected


@pytest.fixture
def engine():
    with attnd.Engine(2) as made:
        yield made


@pytest.fixture(params=["client", pytest.param("engine", marks=pytest.mark.native)])
def anywhere(request):
    """Each kind of client in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def registered_afresh(client):
    """transformers calls the server, and the test leaves no cache there."""
    import torch

    import attnd.hf

    attnd.hf.register(client)
    before = {each.name for each in client.caches()}
    with torch.no_grad():
        yield
    for name in {each.name for each in client.caches()} - before:
        client.cache(name).delete()
