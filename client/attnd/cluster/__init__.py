"""One client over several servers. docs/cluster.md gives the rules.

_link       the link that Client and Cache call, in place of one server's
_servers    calls all servers at once
_layout     which heads and pages each server holds
_log        the write log, by which a call knows that the parts belong together
_entries    that log's entries as values of any dtype
_call       a call's tensors, split and joined by head
_stripes    a call in the terms of a server that holds every n-th page
_attention  the attention calls
_caches     creates, lists and deletes caches
_sequences  forks, prefixes, saves and deletions
_export     sequences as files
_metrics    the servers' metrics as one
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from attnd.client import Client
from attnd.cluster._link import ClusterLink
from attnd.cluster._servers import Servers


class Cluster(Client):
    """A Client whose caches are split among several servers, which it calls at once.

    Each of `urls` is a URL, a Client or an Engine. Every process must give the same ones in the
    same order. `settings` are Client's, and apply to the URLs.
    """

    def __init__(self, urls: Iterable[str | Client], **settings: Any) -> None:
        clients = [] if isinstance(urls, str) else [Client(url, **settings) for url in urls]
        if not clients:
            raise ValueError(f"urls is {urls!r}, but must be a list of one or more servers")
        self.urls = [client.url for client in clients]
        self.url = ",".join(self.urls)
        self._link = ClusterLink(Servers(clients))
