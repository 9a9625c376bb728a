"""attnctl key."""

from __future__ import annotations

import argparse
import hashlib
import json
import secrets

from attnd.cli.commands import Commands
from attnd.cli.terminal import print_json


def _key(arguments: argparse.Namespace) -> None:
    key = f"attnd_{secrets.token_urlsafe(32)}"
    digest = hashlib.sha256(key.encode()).hexdigest()
    if arguments.json:
        print_json({"key": key, "key_sha256": digest})
        return
    entry = json.dumps({"name": arguments.tenant, "key_sha256": [digest]})
    print(f"The key, for the tenant's ATTND_API_KEY. It is stored nowhere:\n  {key}")
    print(f"Its SHA-256, as an entry of the tenants file:\n  {entry}")


def add_commands(commands: Commands) -> None:
    purpose = "make a random key, and its hash for the tenants file"
    key = commands.add("key", _key, purpose, url_help=None, takes_json=True)
    key.add_argument("tenant", nargs="?", default="NAME", help="the name for the entry")
