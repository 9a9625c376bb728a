"""Servers that share a bucket, and what the tests of them have in common."""

import time
from contextlib import closing, contextmanager

import attnd
from bench.launch import Server
from bench.s3_servers import KEYS

LEASE_S = 2.1  # a little more than the bound on staleness


@contextmanager
def serving(folder, url, *flags, env=KEYS):
    with (
        Server(f"--data-dir={folder}", f"--store-url={url}", *flags, env=env) as server,
        attnd.Client(server.url, retries=0) as client,
    ):
        client.server = server
        yield client


def outlast_lease():
    time.sleep(LEASE_S)


def save_status(client, sequence, query="", body=None):
    with closing(client.server.connect()) as connection:
        connection.request("POST", f"/v1/caches/kept/sequences/{sequence}/save?{query}", body)
        return connection.getresponse().status
