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
