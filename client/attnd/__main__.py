"""The command line: python -m attnd diagnose FILE."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from attnd import AttndError, Client


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m attnd")
    diagnose = parser.add_subparsers(required=True, dest="command").add_parser(
        "diagnose",
        help="judge a kernel's output, and name the cause of its error",
        epilog="Exits with 0 on a pass, 1 on a fail, and 2 if there was no diagnosis. "
        "The key, if any, is ATTND_API_KEY.",
    )
    diagnose.add_argument("file", type=Path, help="safetensors or JSON with q, k, v and candidate")
    diagnose.add_argument(
        "options", nargs="*", metavar="OPTION=VALUE", help="such as causal=true or min_pcc=0.999"
    )
    diagnose.add_argument(
        "--url",
        default=os.environ.get("ATTND_URL", "http://127.0.0.1:8080"),
        help="default: ATTND_URL or %(default)s",
    )
    diagnose.add_argument(
        "--html", type=Path, metavar="PAGE", help="also save the report as a page"
    )
    arguments, more = parser.parse_known_args()  # options may follow a flag
    if unknown := [
        word for word in [*arguments.options, *more] if "=" not in word or word[0] == "-"
    ]:
        diagnose.error(f"{unknown[0]} is neither a flag nor OPTION=VALUE")
    options = dict(option.split("=", 1) for option in [*arguments.options, *more])
    try:
        with Client(arguments.url, api_key=os.environ.get("ATTND_API_KEY")) as client:
            diagnosis = client.diagnose_file(arguments.file, html=arguments.html, **options)
    except (AttndError, OSError, ValueError) as error:
        print(f"attnd: {error}", file=sys.stderr)
        return 2
    print(diagnosis)
    return 0 if diagnosis.passed else 1


if __name__ == "__main__":
    sys.exit(main())
