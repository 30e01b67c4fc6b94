"""Whether a model is still as it was loaded. A graph would skip any code that was added to it."""

import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from transformers import GenerationMixin, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ._refusal import Refusal, require

# Once `kernels` is installed, it wraps functions of transformers without changing them.
_PACKAGES = ("torch", "transformers", "mircuda", "kernels")
_SCALARS = frozenset((bool, int, float, str, type(None)))
_TENSORS = (torch.Tensor, nn.Parameter)
_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
# transformers leaves these behind after output_hidden_states, and they then do nothing.
_IDLE_HOOKS = "transformers.utils.output_capturing"


def _check_code(code: Any, name: str, seen: set[int]) -> None:
    """Goes on to what it wraps, and within a model's file to the functions that it calls."""
    code = getattr(code, "__func__", code)
    if id(code) in seen or isinstance(code, BuiltinFunctionType):
        return
    seen.add(id(code))
    is_function = isinstance(code, FunctionType)
    # functools.wraps copies __module__, but not the globals.
    home = code.__globals__.get("__name__", "") if is_function else type(code).__module__
    package = home.partition(".")[0]
    wrapped = getattr(code, "__wrapped__", None)
    is_standard = package in sys.stdlib_module_names and (
        is_function or hasattr(code, "cache_info")
    )
    if package not in _PACKAGES and not is_standard:
        raise Refusal(f"{name} comes from {home}")
    if wrapped is not None:
        _check_code(wrapped, name, seen)
    elif is_function and home.startswith("transformers.models."):
        for used in code.__code__.co_names:
            if callable(found := code.__globals__.get(used)) and not isinstance(found, type):
                _check_code(found, used, seen)


def _check_class(kind: Any, seen: set[int]) -> None:
    require(kind.__module__.partition(".")[0] in _PACKAGES, f"it has a {kind.__name__}")
    _check_code(kind.forward, f"{kind.__name__}.forward", seen)
    for base in kind.__mro__:
        if base.__module__.startswith("transformers.models."):
            for name, method in vars(base).items():
                if isinstance(method, FunctionType):
                    _check_code(method, f"{base.__name__}.{name}", seen)


def _check_loop(model: Any, configs: list[Any], seen: set[int]) -> None:
    hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    require(not hooks, "there are global hooks")
    _check_code(GenerationMixin._sample, "_sample", seen)
    for name in _LOOP_METHODS:
        _check_code(vars(model).get(name) or getattr(type(model), name), name, seen)
    for name in _LOOP_METHODS[1:]:
        require(getattr(type(model), name) is getattr(GenerationMixin, name), f"it has a {name}")
    for name in {config._attn_implementation for config in configs} - {"eager"}:
        require("paged" not in str(name), f"its attention is {name}")
        _check_code(ALL_ATTENTION_FUNCTIONS.get(name), f"the attention {name}", seen)


def _check_module(module: nn.Module, state: dict[str, Any]) -> None:
    name = type(module).__name__
    require(not state["training"], f"a {name} is in training mode")
    replaced = "forward" in state or state.get("_compiled_call_impl")
    require(not replaced, f"the forward of a {name} was replaced")
    hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
    idle = all(getattr(hook, "__module__", None) == _IDLE_HOOKS for hook in hooks)
    require(idle, f"a {name} has hooks")


def fingerprint(model: Any, device: torch.device) -> list[Any]:
    """All that a graph of the model takes for granted. The tensors' values are not part of it."""
    configs = [model.config, model.config.get_text_config(decoder=True)]
    facts: list[Any] = [
        repr([x for x in vars(config).items() if not isinstance(x[1], PreTrainedConfig)])
        for config in configs
    ]
    modules, devices = [model], set()
    for module in modules:  # every call pays for this loop, and modules() is several times slower
        state = module.__dict__
        if (
            state["training"]
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or "forward" in state
            or "_compiled_call_impl" in state
        ):
            _check_module(module, state)
        modules += [x for x in state["_modules"].values() if x is not None]
        facts += [x for name, x in state.items() if type(x) in _SCALARS and name[0] != "_"]
        for x in (*state["_parameters"].values(), *state["_buffers"].values()):
            if type(x) in _TENSORS:
                facts += (x.data_ptr(), x.dtype)
                devices.add(x.device)
            elif x is not None:
                raise Refusal(f"it has a {type(x).__name__}")
    require(devices == {device}, "the model and its input are not all on one device")
    kinds, seen = [*map(type, modules)], set[int]()
    for kind in {*kinds[1:], type(model).__base__}:
        _check_class(kind, seen)
    _check_code(type(model).forward, "the model's forward", seen)
    _check_loop(model, configs, seen)
    return [facts, kinds, modules[1:]]
