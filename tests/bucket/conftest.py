import uuid

import pytest

from bench.s3_servers import KEYS, minio, running, seaweedfs


@pytest.fixture(scope="session", params=[seaweedfs, minio])
def store(request, tmp_path_factory):
    with running(request.param, tmp_path_factory.mktemp(request.param.__name__)) as started:
        yield started


@pytest.fixture
def url(store, monkeypatch):
    """An empty folder of the bucket. Servers find its keys in the environment."""
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    return f"{store.bucket}/{uuid.uuid4().hex}"
