"""Names the weights that vLLM has loaded, by where they came from.

They cannot be read back from the model, since on CPUs vLLM packs them into opaque handles.
"""

from __future__ import annotations

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# The loaders that read nothing but the model's own folder or repository.
_LOAD_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_LOAD_FORMATS |= {"gguf", "runai_streamer", "runai_streamer_sharded", "sharded_state"}
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_DESCRIPTIONS = {".json", ".py"}  # which list the shards, set the quantisation, or are the model


class Unidentified(Exception):
    """Nothing tells this engine's pages from another's. The message says why."""


def commit_of(revision: str | None) -> str | None:
    """huggingface_hub's resolved revision is a string such as "main" that carries its commit."""
    commit = getattr(revision, "resolved", revision)
    return str(commit) if commit and re.fullmatch("[0-9a-f]{40}", commit) else None


def identify_weights(config: Any, label: str | None, started_ns: int) -> list[object]:
    """`label` is the user's name for the weights, and answers any doubt about them. vLLM began to
    load them after `started_ns`."""
    model = config.model_config
    path, commit = Path(model.model), commit_of(model.revision)
    digests = _digest_files(path) if path.exists() else {}
    if files_changed(path, started_ns):
        raise Unidentified(f"the files of {path} have changed since vLLM began to load them")
    doubt = _doubt(config, path.exists(), any(Path(name).suffix in _WEIGHTS for name in digests))
    if doubt and not label:
        raise Unidentified(f'{doubt}; name the weights with "model" in kv_connector_extra_config')
    source = model.model_weights or (None if digests else [model.model, commit or model.revision])
    return [label, source, digests]


def _doubt(config: Any, local: bool, has_weights: bool) -> str | None:
    """Why the files or the commit may not settle what the model computes."""
    model, parallel = config.model_config, config.parallel_config
    load_format = config.load_config.load_format
    if model.model_weights:
        return f"what {model.model_weights} holds may change"
    if load_format not in _LOAD_FORMATS:
        return f"the load format {load_format} may take its weights from anywhere"
    if local and not has_weights:
        return f"{model.model} holds no weights"
    if local and (parallel.nnodes > 1 or parallel.distributed_executor_backend == "ray"):
        return f"other nodes read their own {model.model}"
    if not local and not commit_of(model.revision):
        return f"the commit of {model.model} is unknown"
    if config.weight_transfer_config or parallel.worker_extension_cls:
        return "a weight transfer or a worker extension may replace the weights in memory"
    facts = model.hf_config.to_dict()
    if borrowed := [value for key, value in facts.items() if key.endswith("_model_id") and value]:
        return f"the model takes some weights from {borrowed[0]}"
    if model.trust_remote_code and model.using_transformers_backend():
        unpinned = model.code_revision and not commit_of(model.code_revision)
        if unpinned or "--" in str(facts.get("auto_map")):
            return "the model's code is from a branch or repository that may change"
    return None


def _files(model: Path) -> list[Path]:
    if model.is_file():  # it may be the first part of a split GGUF file
        parts = re.sub(r"-\d+(-of-\d+\.gguf)$", r"-*\1", model.name)
        return [model] if parts == model.name else sorted(model.parent.glob(parts))
    found = []
    for folder, children, names in os.walk(model, followlinks=True):
        children[:] = [name for name in children if not name.startswith((".", "checkpoint-"))]
        found += [Path(folder, name) for name in names]
    return sorted(path for path in found if path.suffix in _WEIGHTS | _DESCRIPTIONS)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _digest_files(model: Path) -> dict[str, str]:
    """Of every byte, since a fine-tune may differ in a single row."""
    files, root = _files(model), model if model.is_dir() else model.parent
    try:
        with ThreadPoolExecutor(thread_name_prefix="attnd") as threads:
            digests = zip(files, threads.map(_digest, files), strict=True)
            return {str(path.relative_to(root)): digest for path, digest in digests}
    except OSError as error:
        raise Unidentified(f"a file of the model cannot be read: {error}") from error


def files_changed(model: Path, since_ns: int) -> bool:
    """Whether a file of a local model has been written, or its path now leads to another."""
    try:
        return any(_path_changed(path.absolute(), since_ns) for path in _files(model))
    except OSError:
        return True


def _path_changed(path: Path, since_ns: int) -> bool:
    """By ctime, which no tool can set back. A folder's moves with its mtime when an entry comes or
    goes, and alone when the folder is renamed."""
    for part in (path, *path.parents):
        status = part.lstat()
        if part.is_symlink():
            if status.st_ctime_ns > since_ns or _path_changed(
                part.parent / part.readlink(), since_ns
            ):
                return True
        elif status.st_ctime_ns > since_ns and (
            not part.is_dir() or status.st_ctime_ns != status.st_mtime_ns
        ):
            return True
    return False
