"""attnctl. Each module adds its commands to the parser, and this one turns errors into exit codes.

docs/attnctl.md is the manual.
"""

from __future__ import annotations

import argparse
import os
import signal
import ssl
import sys

from attnd import AttndError
from attnd.cli import caches, diagnosis, keys, status, transfers
from attnd.cli.commands import URL_HELP, Commands, Declined, Exit
from attnd.cli.terminal import printable

_BY_STATUS = {401: Exit.DENIED, 403: Exit.DENIED, 404: Exit.NOT_FOUND, 503: Exit.UNREACHABLE}


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="attnctl",
        description="Manages an attnd server, and diagnoses attention kernels.",
        epilog="The key, if the server has one, is ATTND_API_KEY.",
    )
    parser.add_argument("--url", help=URL_HELP)
    commands = Commands(parser)
    for module in status, caches, transfers, keys, diagnosis:
        module.add_commands(commands)
    arguments, more = parser.parse_known_args(words)  # options may follow a flag
    if "options" in arguments:
        arguments.options += more
    elif more:
        arguments.refuse(f"unrecognized arguments: {' '.join(more)}")
    return arguments


def _exit_code(error: Exception) -> Exit:
    if isinstance(error, AttndError):
        return _BY_STATUS.get(error.status, Exit.FAILED)
    if isinstance(error, ConnectionError | TimeoutError | ssl.SSLError):
        return Exit.UNREACHABLE
    return Exit.USAGE if isinstance(error, ValueError) else Exit.FAILED


def _explain(error: Exception) -> str:
    if isinstance(error, AttndError) and error.status == 401:
        given = os.environ.get("ATTND_API_KEY")
        return f"{error} ({'check' if given else 'set'} ATTND_API_KEY)"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return "the server did not answer in time" if isinstance(error, TimeoutError) else str(error)


def run(words: list[str]) -> int:
    arguments = _parse(words)
    try:
        code = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `attnctl ls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (AttndError, Declined, OSError, ValueError, ImportError, RuntimeError) as error:
        print(f"attnctl: {printable(_explain(error))}", file=sys.stderr)
        return int(arguments.error_code or _exit_code(error))
    return int(code or Exit.OK)


def _unwind(number: int, frame: object) -> None:
    """Exits by an exception, so that partial files are removed and the cursor is restored."""
    sys.exit(128 + number)


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ():
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores the second
            signal.signal(number, _unwind)
    return run(sys.argv[1:])
