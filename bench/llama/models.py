"""Models as GGUF files, and text for them. Each is made once, in the build folder."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from bench.llama.ggml import BUILD, encode

FOLDER = BUILD / "models"


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """What the program wrote, to both streams."""
    done = subprocess.run(
        command,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}")
    return done.stdout


def converted(name: str) -> Path:
    """A model of the Hugging Face hub in f16, by llama.cpp's own converter."""
    path = FOLDER / f"{name.split('/')[1]}-f16.gguf"
    if path.exists():
        return path
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    FOLDER.mkdir(parents=True, exist_ok=True)
    wanted = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        for file in Path(snapshot_download(name, allow_patterns=wanted)).iterdir():
            if file.name == "model.safetensors":  # the converter stops at GPT-2's causal masks
                weights = {k: v for k, v in load_file(file).items() if ".attn.bias" not in k}
                save_file(weights, Path(folder, file.name))
            elif any(map(file.match, wanted)):
                Path(folder, file.name).symlink_to(file)
        converter, part = BUILD / "source/convert_hf_to_gguf.py", Path(folder, "model.gguf")
        run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", part)
        part.rename(path)
    return path


def quantised(name: str) -> Path:
    path = FOLDER / f"{name.split('/')[1]}-q4_0.gguf"
    if not path.exists():
        run(BUILD / "bin/llama-quantize", converted(name), path.with_suffix(".part"), "q4_0")
        path.with_suffix(".part").rename(path)
    return path


class Shape(NamedTuple):
    """A Llama with 32 heads, 8 of them for keys, cut down to some of its layers."""

    name: str
    width: int
    hidden: int
    layers: int
    all_layers: int

    @property
    def vocabulary(self) -> int:
        """Cut down alike, so that the output layer keeps its share of the time."""
        return 128256 * self.layers // self.all_layers // 64 * 64


def random_weights(shape: Shape) -> Path:
    """In q4_0."""
    import gguf

    path = FOLDER / f"random-{shape.name}-{shape.layers}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    random, width, hidden = np.random.default_rng(0), shape.width, shape.hidden

    def add(name: str, rows: int, columns: int) -> None:
        weights = random.standard_normal((rows, columns), np.float32) * columns**-0.5
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", encode(weights, "q4_0"), raw_dtype=kind)

    add("token_embd", shape.vocabulary, width)
    add("output", shape.vocabulary, width)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(shape.layers):
        for name in "attn_norm", "ffn_norm":
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name, rows in ("q", width), ("k", width // 4), ("v", width // 4), ("output", width):
            add(f"blk.{layer}.attn_{name}", rows, width)
        add(f"blk.{layer}.ffn_gate", hidden, width)
        add(f"blk.{layer}.ffn_up", hidden, width)
        add(f"blk.{layer}.ffn_down", width, hidden)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".part").rename(path)
    return path


def text() -> str:
    """The Python language reference, which every Python installation carries."""
    return " ".join(" ".join(dict.fromkeys(topics.values())).split())


def perplexity(
    model: Path, context: int, chunks: int, *flags: str, env: Mapping[str, str] | None = None
) -> tuple[float, str]:
    """By llama-perplexity, which scores the second half of each chunk; and the program's log."""
    file = FOLDER / "text.txt"
    file.write_text(text()[: 8 * context * max(chunks, 2)])
    sizes = "-c", str(context), "-b", str(min(context, 2048)), "--chunks", str(chunks)
    log = run(BUILD / "bin/llama-perplexity", "-m", model, "-f", file, *sizes, *flags, env=env)
    return float(re.findall(r"PPL = ([\d.]+)", log)[0]), log
