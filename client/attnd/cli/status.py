"""attnctl status."""

from __future__ import annotations

import argparse
from typing import Any

from attnd.cli.commands import Commands, connect, get_json
from attnd.cli.terminal import UNKNOWN, counted, duration, print_json, print_table, size

_RECENT_S = 60


def _usage(usage: dict[str, Any]) -> str:
    used, limit = usage["bytes"], usage["limit"]
    return f"{size(used)} of {size(limit)} ({used / limit:.0%})" if limit else size(used)


def _prefixes(matches: int, hits: int, hit_tokens: int, **_: object) -> str:
    if not matches:
        return "none was looked up"
    return f"{hits:,} of {matches:,} ({hits / matches:.0%}), {counted(hit_tokens, 'token')} reused"


def _recent(intervals: list[dict[str, Any]]) -> list[tuple[str, str]]:
    def total(member: str) -> Any:
        return sum(each[member] for each in intervals)

    seconds = total("seconds")
    throughput = f"{total('tokens') / seconds:,.0f} tokens/s"
    throughput += f", {total('flops') / seconds / 1e9:,.1f} GFLOP/s"
    latency, error = "no attention calls", "no call was verified"
    if called := [each["latency_ms"] for each in intervals if each["calls"]]:
        worst = max(each["max"] for each in called)
        latency = f"lately {called[-1]['p50']:,.2f} ms at the median; at worst {worst:,.2f} ms"
    if errors := [float(each["rel_l2"]["max"]) for each in intervals if each["verified"]]:
        error = f"at worst {max(errors):.1e}, in {counted(total('verified'), 'verified call')}"
    return [
        (
            f"Last {seconds:.0f} s",
            f"{counted(total('requests'), 'request')}, {total('failures'):,} failed",
        ),
        ("  Throughput", throughput),
        ("  Latency", latency),
        ("  Error", error),
    ]


def _summary(url: str, status: dict[str, Any]) -> list[tuple[str, str]]:
    server = f"attnd {status['version']} at {url}, up {duration(status['uptime_s'])}"
    rows = [
        ("Server", server),
        ("Backend", f"{status['backend']}, {counted(status['threads'], 'thread')}"),
        ("Cache memory", _usage(status["memory"])),
    ]
    if status["tenant"] is None:
        rows.append(("Data directory", _usage(status["disk"]) if status["disk"] else "none"))
    rows.append(("Prefix hits", _prefixes(**status["prefixes"])))
    return rows + _recent(status["intervals"][-_RECENT_S // status["interval_s"] :])


def _tenant_row(tenant: dict[str, Any]) -> list[str]:
    limit = size(tenant["cache_limit"]) if tenant["cache_limit"] else UNKNOWN
    return [tenant["name"], f"{tenant['cache_count']:,}", size(tenant["bytes"]), limit]


def _status(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        status = get_json(client, "/v1/status", "intervals")
    if arguments.json:
        print_json(status)
        return
    print_table(["", ""], _summary(client.url, status))
    print()
    print_table(["Tenant", ">Caches", ">Size", ">Limit"], map(_tenant_row, status["tenants"]))


def add_commands(commands: Commands) -> None:
    commands.add("status", _status, "show the server's load, memory and tenants", takes_json=True)
