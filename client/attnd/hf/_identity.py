"""A digest of all that decides a model's keys, other than its tokens.

This is an allow-list. It walks every attribute of every module, and each value is either of a type
that it can read in full or a reason not to reuse. So is any code but that of the libraries below,
since code can read anything.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import operator
import sys
from collections.abc import Mapping
from itertools import compress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from attnd.hf._architectures import check_architecture
from attnd.hf._attention import attention_of
from attnd.hf._errors import NotReusable, Unsupported

_LIBRARIES = {"attnd", "peft", "torch", "transformers"}  # and what those import:
_LIBRARIES |= {
    "accelerate",
    "huggingface_hub",
    "kernels",
    "numpy",
    "safetensors",
    "typing_extensions",
}
_LIBRARIES |= sys.stdlib_module_names - {"unittest"}
# Layers that treat each token alike, whatever else is in the call. Quantised layers are not among
# them: some scale their input by its largest element.
_LAYER_FILES = (
    "peft.tuners.lora.layer",
    "peft.utils.other",
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
    "transformers.pytorch_utils",
)
_SAME_IN_TRAINING = (nn.Identity, nn.Linear, nn.ModuleDict, nn.ParameterDict)
# With these options, a row of attention depends on no later row. XAttention's blocks do.
_ROW_OPTIONS = """
    block_size encoding max_rel_l2 min_pcc out_dtype precision return_block_mask return_lse scale
    softcap softmax sparse_min_weight sparse_stride sparse_threshold timeout_ms verify window_left
"""
_ROW_SETTINGS = [("causal", True), ("sparse", "none"), ("sparse", "sketch"), ("sparse", None)]
# Attributes that no forward call reads: how a model was loaded, is saved, generates or is compiled.
# `rope_deltas` is read only by a call that has no positions, and ours always have them.
_BOOKKEEPING = """
    _compiled_call _compiled_call_impl _hf_peft_config_loaded _is_hf_initialized _is_torch_compile
    _kernels_mode _keys_to_ignore_on_load_missing _keys_to_ignore_on_load_unexpected
    _keys_to_ignore_on_save _last_compile_config _loss_function _output_capturing_hooks_installed
    _previous_max_cache_length _use_kernels _weight_conversions all_tied_weights_keys generate
    generation_config hf_device_map name_or_path peft_config prepare_inputs_for_generation
    rope_deltas
"""
_CONFIG_BOOKKEEPING = {"_name_or_path", "architectures", "dtype", "transformers_version"}
_UNREAD = {*_BOOKKEEPING.split()}
_IGNORED = {*_UNREAD, *vars(nn.Module())} - {"_buffers", "_modules", "_parameters"}
_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype}
_COLUMNS = 509  # a prime, so that no layer's rows line up with these
_BLOCK_ROWS = 512  # 2 MB
_SMALL_BYTES = 1 << 16  # these are hashed whole


def identify(model: Any) -> str:
    """The same in every process that would compute the same keys. Raises NotReusable."""
    return _digest(model, _call_settings(model)).hexdigest()


def _digest(model: Any, settings: tuple[list[object], dict[str, Any]]) -> _Digest:
    check_architecture(model)
    digest = _Digest()
    versions = transformers.__version__, getattr(sys.modules.get("peft"), "__version__", None)
    digest.add(versions if hasattr(model, "peft_config") else versions[0], "the libraries")
    digest.add(settings[0], "PyTorch's settings")
    digest.add(settings[1], "the options of attnd.hf.register")
    digest.add(model, "model")
    return digest


class Snapshot:
    """A model's identity, and a quick test that nothing which it covers has changed since.

    That test reads no weights, and so misses a write through a tensor's `.data`.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._settings = model, _call_settings(model)
        digest = _digest(model, self._settings)
        self.identity = digest.hexdigest()
        self._containers = digest.containers
        self._contents = [each.copy() for each in self._containers]
        self._tensors = [each for each in digest.tensors if not each.is_inference()]
        self._versions = [(each._version, each.data_ptr()) for each in self._tensors]

    def is_current(self) -> bool:
        versions = [(each._version, each.data_ptr()) for each in self._tensors]
        try:
            pairs = zip(self._containers, self._contents, strict=True)
            changed = map(operator.ne, self._containers, self._contents)
            return (
                versions == self._versions
                and _call_settings(self._model) == self._settings
                and all(_settles(*pair) for pair in compress(pairs, changed))
            )
        except (NotReusable, RuntimeError):  # the latter from comparing a tensor with another
            return False


def _settles(container: Any, contents: Any) -> bool:
    """Whether only attributes that no forward call reads have changed. They then count as seen."""
    if not isinstance(container, dict):
        return False
    names = container.keys() | contents.keys()
    changed = {name for name in names if container.get(name) is not contents.get(name)}
    if not changed <= _UNREAD:
        return False
    contents.clear()
    contents.update(container)
    return True


def _call_settings(model: Any) -> tuple[list[object], dict[str, Any]]:
    _check_thread()
    return _arithmetic(model.device.type), dict(_options(model))


def weights_checksum(model: Any) -> str:
    """Of any model. Handles hold it, so it must never change."""
    checksum = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.is_quantized:
            raise Unsupported(f"attnd cannot read {name}, and so cannot tell this model's weights")
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        for part in _sums(tensor):
            checksum.update(part.cpu().numpy().tobytes())
    return checksum.hexdigest()


def _check_thread() -> None:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise NotReusable("a global forward hook is registered")
    modes = torch.overrides._get_current_function_mode_stack() + _get_current_dispatch_mode_stack()
    for mode in modes:
        if type(mode) is not DeviceContext:
            raise NotReusable(f"a {type(mode).__name__} intercepts PyTorch's operations")


def _arithmetic(device: str) -> list[object]:
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    try:
        products = torch.get_float32_matmul_precision()
    except RuntimeError:  # since PyTorch 2.9, if it has been set for one backend
        products = getattr(torch.backends, "mkldnn" if device == "cpu" else "cuda").matmul
        products = products.fp32_precision
    return [torch.get_autocast_dtype(device) if autocast else None, products]


def _options(model: Any) -> dict[str, Any]:
    options = attention_of(model).options
    for name, value in options.items():
        if name not in _ROW_OPTIONS.split() and (name, value) not in _ROW_SETTINGS:
            raise NotReusable(f"with the option {name!r}, a key may depend on later tokens")
    return options


def _sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The sums of its bits along rows and along columns. They run on the tensor's own device, and
    take a tenth of a hash's time."""
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if len(raw) <= _SMALL_BYTES:
        return [raw]
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    whole = len(raw) - len(raw) % (8 * _COLUMNS)
    words = raw[:whole].view(torch.int64).view(-1, _COLUMNS)
    # On a CPU, the second sum over a block finds it in the cache.
    blocks = words.split(_BLOCK_ROWS * torch.get_num_threads()) if words.is_cpu else [words]
    columns, rows = zip(*((block.sum(0), block.sum(1)) for block in blocks), strict=True)
    return [torch.stack(columns).sum(0), torch.cat(rows), raw[whole:]]


def _file_of(code: Any) -> str:
    """The module that holds this callable's code. `functools.wraps` can disguise `__module__`."""
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__"))
    if isinstance(code, functools.partial):
        return _file_of(code.func)
    if isinstance(code, MethodType | staticmethod | classmethod):
        return _file_of(code.__func__)
    return code.__module__ if isinstance(code, type) else type(code).__module__


def _checked_name(code: Any, path: str) -> str:
    """The name of a library's function or class, under any decorators."""

    def foreign(each: Any) -> bool:
        return _file_of(each).partition(".")[0] not in _LIBRARIES

    code = inspect.unwrap(code, stop=foreign) if isinstance(code, FunctionType) else code
    if foreign(code):
        raise NotReusable(f"{path} is code from {_file_of(code)}")
    return f"{_file_of(code)}.{getattr(code, '__qualname__', type(code).__name__)}"


class _Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}  # by id: its number, and it, to keep the id
        self._checked: set[Any] = {object, nn.Module, transformers.PreTrainedModel}  # or trusted
        self.containers: list[Any] = []  # all that was read and can change
        self.tensors: list[torch.Tensor] = []

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _write(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            self._write("again", self._seen[id(value)][0])
            return False
        self._seen[id(value)] = len(self._seen), value
        return True

    def add(self, value: Any, path: str) -> None:
        """`path` names the value in a refusal."""
        if type(value) in _SCALARS or isinstance(value, enum.Enum):
            self._write(value)
        elif type(value) is torch.device:
            self._write("device")
        elif type(value) in (list, tuple, torch.Size, set, frozenset):
            self._write("list", len(value))
            self.containers += [value] if type(value) in (list, set) else []
            for item in sorted(value, key=repr) if isinstance(value, set | frozenset) else value:
                self.add(item, path)
        elif isinstance(value, dict) and _checked_name(type(value), path):
            self.containers.append(value)
            self._add_mapping(value, path)
        elif self._is_new(value):
            self._add_object(value, path)

    def _add_mapping(self, values: Mapping[Any, Any], path: str) -> None:
        self._write("dict", len(values))
        for key in sorted(values, key=repr):
            if type(key) is str and type(values[key]) in _SCALARS:  # as most are
                self._write(key, values[key])
            else:
                self.add(key, path)
                self.add(values[key], f"{path}.{key}")

    def _add_object(self, value: Any, path: str) -> None:
        if type(value) in (torch.Tensor, nn.Parameter):
            self._add_tensor(value, path)
        elif isinstance(value, nn.Module):
            self._add_module(value, path)
        elif isinstance(value, transformers.PreTrainedConfig):
            self._write(_checked_name(type(value), path))
            self.containers.append(vars(value))
            self._add_mapping(_settings(value.to_dict()), path)
        elif isinstance(value, type | BuiltinFunctionType):
            self._write(_checked_name(value, path))
        elif isinstance(value, FunctionType):
            self._write(_checked_name(value, path))
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self.add([cells, value.__defaults__, value.__kwdefaults__], path)
        elif isinstance(value, MethodType):
            self.add([value.__func__, value.__self__], path)
        elif isinstance(value, functools.partial):
            self.add([value.func, value.args, value.keywords], path)
        else:
            raise NotReusable(f"{path} is a {type(value).__name__}, which attnd cannot read")

    def _add_tensor(self, tensor: torch.Tensor, path: str) -> None:
        if tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
            raise NotReusable(f"{path} is not a dense tensor in memory")
        self._write(tensor.dtype, tensor.shape)
        self.tensors.append(tensor)
        for part in _sums(tensor):
            self._hash.update(part.cpu().numpy().tobytes())

    def _add_module(self, module: nn.Module, path: str) -> None:
        kind = type(module)
        if not kind.__module__.startswith(_LAYER_FILES):
            raise NotReusable(f"{path} is a {kind.__module__}.{kind.__name__}")
        if module.training and not _is_same_in_training(module):
            raise NotReusable(f"{path} is in training mode: call model.eval()")
        # The outermost hooks run outside `forward`, whose arguments are checked.
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for hook in hooks if path != "model" else ():
            if _file_of(hook) != "transformers.utils.output_capturing":
                raise NotReusable(f"{path} has a forward hook, from {_file_of(hook)}")
        if self._is_new(kind):
            self._add_class(kind)
        self.containers += [vars(module), module._modules, module._parameters, module._buffers]
        self.containers += [module._forward_pre_hooks, module._forward_hooks]
        state = {name: value for name, value in vars(module).items() if name not in _IGNORED}
        children = state.pop("_modules")
        tensors = state.pop("_parameters") | state.pop("_buffers")
        self._write(list(children))  # their order is the order of the layers
        self._add_mapping(state | tensors | children, path)

    def _add_class(self, kind: type[nn.Module]) -> None:
        """Its methods and the functions of its file, since libraries of kernels replace those."""
        self._write(_checked_name(kind, kind.__name__))
        self._write(_checked_name(kind.forward, f"{kind.__name__}.forward"))
        owners: set[Any] = {*kind.__mro__, sys.modules[kind.__module__]}
        for owner in owners - self._checked:
            self._checked.add(owner)
            for name, value in list(vars(owner).items()):
                compiled = inspect.ismodule(owner) and name.startswith("__")  # by Dynamo
                if callable(value) and not isinstance(value, type) and not compiled:
                    _checked_name(value, f"{owner.__name__}.{name}")


def _is_same_in_training(module: nn.Module) -> bool:
    """PEFT adds its layers in training mode, and `eval` misses what `kernels` wraps."""
    if type(module) in _SAME_IN_TRAINING or (isinstance(module, nn.Dropout) and module.p == 0):
        return True
    return _checked_name(type(module).forward, "forward").startswith(("kernels.", "peft."))


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _CONFIG_BOOKKEEPING
    }
