"""Every kernel that differs from `Kernel` by one small change to one expression."""

from __future__ import annotations

import ast
import inspect
import random
from collections.abc import Iterator
from typing import NamedTuple

from bench.bugs import kernel

SPLIT = 256  # keys, so that the merge has work

_OPERATORS: dict[type, list[type]] = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div, ast.Add],
    ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Mod],
    ast.Mod: [ast.FloorDiv],
    ast.BitAnd: [ast.BitOr],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
}
_CONFUSED = [
    *(("b", "h"), ("q_len", "kv_len"), ("q_lens", "kv_lens"), ("cu_seqlens_q", "cu_seqlens_k")),
    *(("window_left", "window_right"), ("tile", "split"), ("heads", "group"), ("k", "v")),
    *(("top", "total"), ("max", "min"), ("max", "sum"), ("maximum", "minimum"), ("exp", "exp2")),
    *(("tanh", "sin"), ("abs", "negative"), ("page", "slot"), ("p", "keep"), ("tops", "totals")),
]
_INTEGERS = {
    "b",
    "h",
    "q_len",
    "kv_len",
    "keys",
    "head",
    "page",
    "slot",
    "offset",
    "start",
    "ahead",
}
_OF_INTEGERS = ["{} + 1", "{} - 1", "{} * 0", "{} % 2", "{} % 256", "{} // 16 * 16"]
_FLOATS = {"s", "p", "x", "v", "bias", "keep", "total", "top", "acc", "scaled", "weights", "limit"}
_OF_FLOATS = [
    *("{} * 1.1", "np.clip({}, -50, 50)", "np.clip({}, -1e4, 1e4)"),
    *("rounded(np.asarray({}), np.float16)", "rounded(np.asarray({}), BF16)"),
]


class Mutant(NamedTuple):
    node: ast.expr
    text: str  # in its place

    def __str__(self) -> str:
        return f"line {self.node.lineno}: {ast.unparse(self.node)} -> {self.text}"

    def build(self) -> kernel.Kernel:
        lines, node = inspect.getsource(kernel).splitlines(), self.node
        assert node.end_lineno
        before, after = lines[node.lineno - 1], lines[node.end_lineno - 1]
        changed = f"{before[: node.col_offset]}({self.text}){after[node.end_col_offset :]}"
        lines[node.lineno - 1 : node.end_lineno] = [changed]
        names = {"__name__": kernel.__name__}
        exec("\n".join(lines), names)
        return type("Mutated", (names["Kernel"],), {"split": SPLIT})()  # type: ignore[arg-type,no-any-return]


def _of_a_name(node: ast.Name | ast.Attribute) -> Iterator[str]:
    text = ast.unparse(node)
    name = text.rpartition(".")[2]
    for pair in _CONFUSED:
        if name in pair:
            yield text.removesuffix(name) + pair[name == pair[0]]
    forms = _OF_INTEGERS if name in _INTEGERS else _OF_FLOATS if name in _FLOATS else []
    yield from (form.format(text) for form in forms)
    yield from ["1e4", "1e9", "1e30", "0.0"] if name == "inf" else []


def _changes(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
            yield from _of_a_name(node)
        case ast.Constant(value=bool(value)):
            yield str(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield from (str(value + 1), str(value - 1))
        case ast.BinOp(left, op, right):
            others = [ast.BinOp(left, other(), right) for other in _OPERATORS.get(type(op), [])]
            yield from map(ast.unparse, [*others, left, right])
        case ast.Compare(left, [op], rights):
            for other in _OPERATORS.get(type(op), []):
                yield ast.unparse(ast.Compare(left, [other()], rights))
            yield from ("True", "False")
        case ast.UnaryOp(operand=operand):
            yield ast.unparse(operand)
        case ast.IfExp(_, body, orelse):
            yield from map(ast.unparse, (body, orelse))
        case ast.Call(args=arguments):
            yield from (ast.unparse(each) for each in arguments if type(each) is not ast.Starred)


def mutants(held_out: bool) -> list[Mutant]:
    """In a seeded order. A third are held out, and the suite's cases are never tuned on those."""
    tree = ast.parse(inspect.getsource(kernel))
    (own,) = (each for each in tree.body if getattr(each, "name", "") == "Kernel")
    methods = [each for each in ast.walk(own) if isinstance(each, ast.FunctionDef)]
    nodes = [node for method in methods for line in method.body for node in ast.walk(line)]
    every = [Mutant(n, text) for n in nodes if isinstance(n, ast.expr) for text in _changes(n)]
    random.Random(0).shuffle(every)
    return every[: len(every) // 3] if held_out else every[len(every) // 3 :]
