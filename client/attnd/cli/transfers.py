"""attnctl export, import and backup."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from attnd import AttndError, _streams
from attnd._files import private_file
from attnd._transport import path_of
from attnd.cli.caches import contents, find_sequences
from attnd.cli.commands import (
    Commands,
    add_yes,
    cache_name,
    confirm,
    connect,
    sequence_id,
    transport,
)
from attnd.cli.terminal import note, printable, size, transfer_bar


def _output(name: str) -> AbstractContextManager[BinaryIO]:
    if name != "-":
        return private_file(Path(name))
    if sys.stdout.isatty():
        raise ValueError("standard output is a terminal: redirect it, or name a file")
    return nullcontext(sys.stdout.buffer)


@contextmanager
def _input(name: str) -> Iterator[BinaryIO]:
    """A pipe is copied to a temporary file, since a request states its size and may be repeated."""
    with ExitStack() as stack:
        file = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        if file.isatty():
            raise ValueError("the input is a terminal: redirect it, or name a file")
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        yield file


def _report(written: int, name: str) -> None:
    note(f"Wrote {size(written)} to {'standard output' if name == '-' else name}.")


def _export(arguments: argparse.Namespace) -> None:
    path = path_of(arguments.cache, arguments.id)
    with (
        connect(arguments) as client,
        _output(arguments.file) as file,
        transfer_bar("Exporting") as progress,
    ):
        written = _streams.download(transport(client), path, file, progress)
    _report(written, arguments.file)


def _backup(arguments: argparse.Namespace) -> None:
    with (
        connect(arguments) as client,
        _output(arguments.file) as file,
        transfer_bar("Backing up") as progress,
    ):
        written = _streams.download_backup(transport(client), file, progress)
    _report(written, arguments.file)


def _import(arguments: argparse.Namespace) -> None:
    name, sequence = arguments.cache, arguments.id
    with connect(arguments) as client, _input(arguments.file) as file:
        length = file.seek(0, os.SEEK_END)
        if sequence is None:
            sequence = client.cache(name).new_sequence()
        elif held := find_sequences(client, name, [sequence]):
            what = f"sequence {sequence} of {printable(name)} ({contents([held[sequence]])})"
            confirm(f"replace {what}", arguments)
        try:
            with transfer_bar("Importing") as progress:
                _streams.upload(transport(client), path_of(name, sequence), file, length, progress)
        except BaseException:
            if arguments.id is None:
                with suppress(AttndError, OSError):
                    client.cache(name).delete_sequence(sequence)
            raise
    note(f"Imported {size(length)} as sequence {sequence} of {name}.")
    if arguments.id is None:
        print(sequence)


def add_commands(commands: Commands) -> None:
    export = commands.add("export", _export, "write a sequence to a safetensors file")
    export.add_argument("cache", type=cache_name)
    export.add_argument("id", type=sequence_id)
    export.add_argument("file", help="or - for standard output")
    load = commands.add("import", _import, "read an exported sequence into a cache")
    load.add_argument("cache", type=cache_name)
    load.add_argument("id", nargs="?", type=sequence_id, help="default: a new one, which it prints")
    load.add_argument("file", help="or - for standard input")
    add_yes(load)
    backup = commands.add("backup", _backup, "write a tar of the running server's data directory")
    backup.add_argument("file", help="or - for standard output")
