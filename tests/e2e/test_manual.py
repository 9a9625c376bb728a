"""The manual's examples run as they are written."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
from wire import exact, rel_l2

from bench.launch import BINARY, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language, server):
    text = (ROOT / page).read_text()
    text = re.sub(r"(localhost|127\.0\.0\.1):8080", f"127.0.0.1:{server.port}", text)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/caches.md"])
def test_curl_examples(server, page):
    (script,) = (block for block in blocks(page, "sh", server) if block.startswith("curl"))
    output = subprocess.check_output(["sh", "-ec", script], text=True)
    assert "[1.66047692,2.66047692]" in output
    assert "error" not in output


def gives(names, output, tolerance=2e-6):
    """Whether an output is causal attention on the block's q, k and v, by PyTorch in f64."""
    right = exact({name: torch.as_tensor(names[name]) for name in "qkv"}, is_causal=True)
    return rel_l2(torch.as_tensor(output), right) <= tolerance


# What a block must have done, by the first of these texts that it holds. Each check gets the
# block's names and what it printed. A block that has none must assert, or say in a comment
# what it prints.
CLAIMS = {
    'create_cache("demo"': lambda n, _: (
        gives(n, n["result"].output, 2**-8) and gives(n, n["output"], 2**-8)
    ),
    "out=out": lambda n, _: gives(n, n["out"]),
    "triton.InferInput": lambda n, _: gives(n, n["result"].as_numpy("output").copy()),
    ".attention(q, k, v, causal=True)": lambda n, _: gives(n, n["result"].output),
    "asyncio.gather": lambda _, printed: printed == "4\n",
    "attnd.pytorch.offload": lambda _, printed: printed == "torch.Size([2, 100, 256])\n",
    '"Attention is"': lambda _, printed: re.match(r"Attention is( [a-z]+){3}", printed),
    "diagnose_calls": lambda _, printed: (
        "pass" in printed.lower() and "fail" not in printed.lower()
    ),
}


@pytest.mark.native
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "\n```python" in page.read_text() and page.stem != "tutorial"],
    ids=lambda page: page.name,
)
def test_python_examples(server, page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a failed check leaves its cases in files
    for block in blocks(page, "python", server):
        names = {}
        exec(block, names)
        printed = capsys.readouterr().out
        said = re.findall(r"^ *print\(.*\)  # (.*)", block, re.M)
        assert [line for line in said if line not in printed.splitlines()] == [], printed
        claim = next((claim for text, claim in CLAIMS.items() if text in block), None)
        if claim:
            assert claim(names, printed), block + printed
        else:
            assert said or "assert " in block, f"nothing checks this block:\n{block}"


def reads_as(printed, shown):
    """Words and whole numbers are equal. A fraction depends on the CPU, so it need only be near."""
    fraction = r"(\d+\.\d+(?:e[-+]\d+)?)"
    ours, theirs = (re.split(fraction, " ".join(text.split())) for text in (printed, shown))
    return ours[::2] == theirs[::2] and all(
        float(b) / 3 <= float(a) <= float(b) * 3 if "e" in b else abs(float(a) - float(b)) < 1e-3
        for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )


@pytest.mark.native
def test_the_tutorial_prints_what_it_shows(server, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, outputs = (blocks("docs/tutorial.md", kind, server) for kind in ("python", "text"))
    names = {}
    for block, shown in zip(code, outputs, strict=True):
        exec(block, names)
        printed = capsys.readouterr().out
        lacks_int8 = 'precision="int8"' in block and names["fast"].metrics.precision != "int8"
        assert lacks_int8 or reads_as(printed, shown), block + printed
    assert gives(names, names["result"].output)
    assert gives(names, names["fast"].output, 0.05)


@pytest.mark.native
def test_overlapping_batches_changes_no_result(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["overlap.py", server.url])
    runpy.run_path(str(ROOT / "examples/overlap.py"), run_name="__main__")
    assert "The results are the same." in capsys.readouterr().out


def test_every_cause_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("core/diagnose/*.c"))
    names = re.findall(r'(?:\{FAULT\(|\] = \{")([a-z_]{8,})', source)
    assert len(names) > 40
    manual = (ROOT / "docs/diagnosis.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_every_flag_and_option_is_documented():
    usage = subprocess.check_output([BINARY, "--help"], text=True)
    manual = "".join(page.read_text() for page in PAGES)
    flags = re.findall(r"^  (--\S+) [A-Z]", usage, re.M)
    fields = re.findall(
        r"\{(?:OPTION|TENSOR)\((\w+)\)", (ROOT / "core/problem/request.c").read_text()
    )
    assert flags
    assert fields
    assert [name for name in flags + fields if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
