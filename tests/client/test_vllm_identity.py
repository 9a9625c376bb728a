"""Which engines share pages through the connector. The configurations stand in for vLLM's."""

import os
import shutil
import time
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch

from attnd.vllm.identity import identify
from attnd.vllm.weights import Unidentified


class Resolved(str):
    """As huggingface_hub's ResolvedRevision."""

    def __new__(cls, commit):
        revision = super().__new__(cls, "main")
        revision.resolved = commit
        return revision


def settings(**fields):
    return make_dataclass("Settings", fields)(**fields)


def now_ns():
    """A time between the changes so far and the next, even on the kernel's coarse clock."""
    moment = time.time_ns()
    time.sleep(0.02)
    return moment


def configure(model, facts=None, load_format="auto", parallel=None, transfer=None, **fields):
    model_config = settings(
        **{
            "model": str(model),
            "model_weights": "",
            "revision": None,
            "code_revision": None,
            "trust_remote_code": False,
            "dtype": torch.bfloat16,
            "max_model_len": 256,
            "seed": 0,
            "hf_config": SimpleNamespace(
                to_dict=lambda: {"_name_or_path": str(model), **(facts or {})}
            ),
        }
        | fields
    )
    model_config.original_max_model_len = fields.get("original_max_model_len")
    model_config.using_transformers_backend = lambda: True
    split = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "nnodes": 1}
    split |= {"distributed_executor_backend": "mp", "worker_extension_cls": ""}
    return SimpleNamespace(
        instance_id=str(time.time_ns()),
        model_config=model_config,
        cache_config=settings(cache_dtype="auto"),
        attention_config=settings(backend=None),
        load_config=settings(load_format=load_format),
        parallel_config=SimpleNamespace(**split | (parallel or {})),
        speculative_config=None,
        weight_transfer_config=transfer,
        additional_config={},
    )


def identity(model, label=None, **changes):
    return identify(configure(model, **changes), [], label)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models/a/text").mkdir(parents=True)
    for name in ("model.safetensors", "text/part.bin", "config.json", "README.md"):
        (tmp_path / "models/a" / name).write_bytes(bytes(1 << 20))
    return tmp_path / "models/a"


def test_a_copy_of_the_weights_shares_their_pages(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("Another card")
    assert identity(copy, seed=1) == identity(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "text/part.bin", "config.json"])
def test_every_byte_of_every_file_counts(folder, name):
    before = identity(folder)
    with (folder / name).open("r+b") as file:
        os.pwrite(file.fileno(), b"1", 777_777)
    assert identity(folder) != before


def test_every_part_of_a_split_file_counts(tmp_path):
    first, second = (tmp_path / f"m-0000{i}-of-00002.gguf" for i in (1, 2))
    first.write_text("a")
    second.write_text("b")
    before = identity(first)
    second.write_text("c")
    assert identity(first) != before


def test_a_hubs_weights_are_known_by_their_commit():
    old, new = (identity("org/model", revision=Resolved(digit * 40)) for digit in "12")
    assert new != old == identity("org/model", revision="1" * 40)


@pytest.mark.parametrize(
    "change",
    [
        {"max_model_len": 1024},
        {"original_max_model_len": -1},
        {"dtype": torch.float16},
        {"facts": {"seed": 7}},
        {"a_later_vllms_setting": True},
        {"parallel": {"tensor_parallel_size": 2}},
        {"label": "b"},
    ],
    ids=str,
)
def test_a_setting_counts_unless_it_is_known_to_be_harmless(folder, change):
    assert identity(folder, **change) != identity(folder)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"model_weights": "s3://models/a"}, "s3://models/a"),
        ({"model": "org/model", "revision": "main"}, "commit"),
        ({"model": "org/model"}, "commit"),
        ({"load_format": "dummy"}, "dummy"),
        ({"load_format": "tensorizer"}, "tensorizer"),
        ({"parallel": {"nnodes": 2}}, "other nodes"),
        ({"parallel": {"worker_extension_cls": "rl.Updater"}}, "in memory"),
        ({"transfer": object()}, "in memory"),
        ({"facts": {"text_model_id": "org/text"}}, "org/text"),
        ({"trust_remote_code": True, "code_revision": "main"}, "code"),
        ({"trust_remote_code": True, "facts": {"auto_map": {"AutoModel": "a/b--c.D"}}}, "code"),
    ],
    ids=str,
)
def test_doubtful_weights_need_a_name(folder, change, says):
    change = {"model": folder} | change
    with pytest.raises(Unidentified, match=says):
        identity(**change)
    assert (
        identity(**change, label="a")
        == identity(**change, label="a")
        != identity(**change, label="b")
    )


def test_a_name_does_not_join_two_buckets(folder):
    a, b = (identity(folder, "v1", model_weights=f"s3://models/{name}") for name in "ab")
    assert a != b


def test_a_folder_without_weights_names_none(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(Unidentified, match="holds no weights"):
        identity(tmp_path)


def test_a_setting_of_an_unknown_kind_is_not_guessed_at(folder):
    with pytest.raises(Unidentified, match="function"):
        identity(folder, "a", hook=lambda: None)


@pytest.mark.parametrize(
    "change",
    [
        "cp -p next/a/model.safetensors models/a",
        "mv next/a/model.safetensors models/a",
        "mv models/a old && mv next/a models/a",
        "mv models old && mv next models",
        "ln -sfn next/a current",
    ],
)
def test_files_that_change_while_vllm_loads_name_nothing(folder, tmp_path, change):
    shutil.copytree(folder.parent, tmp_path / "next")
    (tmp_path / "current").symlink_to("models/a")
    config = configure(tmp_path / "current")
    config.instance_id = str(now_ns())
    (folder / "vllm.log").touch()
    assert identify(config, [], None) == identity(folder)
    assert os.system(f"cd {tmp_path} && {change}") == 0
    with pytest.raises(Unidentified, match="have changed"):
        identify(config, [], "a")
