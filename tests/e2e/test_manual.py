"""The manual's examples run as they are written."""

import re
import runpy
import subprocess
import sys

import pytest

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


@pytest.mark.native
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "\n```python" in page.read_text()],
    ids=lambda page: page.name,
)
def test_python_examples(server, page, capsys):
    shared = {}  # the tutorial's blocks build on each other
    for block in blocks(page, "python", server):
        exec(block, shared if page.name == "tutorial.md" else {})
    assert capsys.readouterr().out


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
            assert anchor in [heading.lower().replace(" ", "-").strip("?") for heading in headings]
