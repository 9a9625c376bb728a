"""What the commands share: how they are declared, how they reach the server, and how they end."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any
from urllib.parse import urlencode

from attnd import Client
from attnd._transport import Transport

DEFAULT_URL = "http://127.0.0.1:8080"
URL_HELP = f"the server; default: ATTND_URL, or else {DEFAULT_URL}"
_LARGEST_ID = 2**53 - 1


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    DENIED = 4
    NOT_FOUND = 5


class Declined(Exception):
    """The user has not agreed to a deletion."""


class Commands:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def add(
        self,
        name: str,
        run: Callable[[argparse.Namespace], int | None],
        purpose: str,
        *,
        url_help: str | None = URL_HELP,
        takes_json: bool = False,
        epilog: str | None = None,
    ) -> argparse.ArgumentParser:
        parser = self._parsers.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        parser.set_defaults(run=run, refuse=parser.error, error_code=None)
        if url_help:  # with no default, so that it may come before the command too
            parser.add_argument("--url", help=url_help, default=argparse.SUPPRESS)
        if takes_json:
            parser.add_argument("--json", action="store_true", help="print the result as JSON")
        return parser


def sequence_id(text: str) -> int:
    if not (text.isdecimal() and int(text) <= _LARGEST_ID):
        raise argparse.ArgumentTypeError(f"{text!r} is no sequence id, which is 0 to 2^53 - 1")
    return int(text)


def cache_name(text: str) -> str:
    """An empty name, as from an unset variable, would make the path that of all caches."""
    if not text:
        raise argparse.ArgumentTypeError("the cache's name is empty")
    return text


def connect(arguments: argparse.Namespace) -> Client:
    if arguments.url == "":
        raise ValueError("--url is empty")
    url = arguments.url or os.environ.get("ATTND_URL") or DEFAULT_URL
    return Client(url, api_key=os.environ.get("ATTND_API_KEY"))


def transport(client: Client) -> Transport:
    return client._server("attnctl")


def get_json(client: Client, path: str, member: str, **query: object) -> dict[str, Any]:
    """`member` is one that attnd's reply always has."""
    given = urlencode({name: value for name, value in query.items() if value is not None})
    body = bytes(transport(client).request("GET", f"{path}?{given}" if given else path))
    try:
        reply = json.loads(body)
    except ValueError:
        reply = None
    if not isinstance(reply, dict) or member not in reply:
        raise ConnectionError(f"{client.url} does not answer like attnd: it sent {body[:60]!r}")
    return reply


def add_yes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")


def confirm(action: str, arguments: argparse.Namespace) -> None:
    """Returns only if the user agrees. `action` is printable, and starts with a verb."""
    if arguments.yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise Declined(f"there is no terminal to ask on, so pass --yes to {action}")
    print(f"{action[0].upper()}{action[1:]}? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Declined("nothing was changed")
