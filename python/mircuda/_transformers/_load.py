"""The ways in: transformers' from_pretrained with a MircudaConfig, and mircuda's call of that."""

import inspect
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import transformers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import logging

from .._checkpoint import Checkpoint
from .._gguf import GgufCheckpoint
from .._library import ArgumentError, UnsupportedError
from ._contents import Fusing
from ._download import HUB_KEYWORDS, ask_for_gguf_file, has_only_gguf, is_hub_id, open_checkpoint
from ._quantizer import JOB, Job, MircudaConfig
from ._sdpa import avoid_cudnn

_REFUSED = "state_dict variant distributed_config device_mesh tp_plan tp_size"
# Settings that a fused MoE layer takes from config.json.
_MOE_SETTING = re.compile(r"expert|moe_|routed|top_?k|_group|scoring|_act|swiglu|norm_eps")


def _choose_dtype(dtype: Any, checkpoint: Checkpoint) -> torch.dtype:
    if dtype in (None, "auto"):
        return torch.float16 if checkpoint.dtype == torch.float16 else torch.bfloat16
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (torch.bfloat16, torch.float16, torch.float32):
        raise ArgumentError(f"dtype: expected bfloat16, float16, float32 or auto, got {dtype!r}")
    return chosen


def _read_config(name: Any, trust_remote_code: bool, **hub: Any) -> Any:
    """Kimi K2 is DeepSeek V3 under a model_type that transformers does not know."""
    settings, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if settings.get("model_type") == "kimi_k2" and not trust_remote_code:
        return transformers.DeepseekV3Config.from_dict(settings | {"model_type": "deepseek_v3"})
    return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub)


def _gguf_config(checkpoint: GgufCheckpoint, **changes: Any) -> Any:
    kind = CONFIG_MAPPING[checkpoint.config["model_type"]]
    return kind.from_dict(deepcopy(checkpoint.config), **changes)


def _changes_to_gguf(config: Any, folder: Path, gguf_file: str) -> dict[str, Any]:
    """AutoConfig has read the file in transformers' way, which misses much of it."""
    read = AutoConfig.from_pretrained(folder, gguf_file=gguf_file).to_dict()
    changes = {key: x for key, x in config.to_dict().items() if read.get(key) != x}
    return changes | {"attn_implementation": config._attn_implementation}


def _choose_fusing(config: Any, folder: Path, checkpoint: Checkpoint, fuse_moe: bool) -> Fusing:
    """A fused layer would not heed settings that the caller has changed."""
    if not type(config).__module__.startswith("transformers."):
        return "never"
    if isinstance(checkpoint, GgufCheckpoint):
        stored = _gguf_config(checkpoint)
    else:
        stored = _read_config(folder, trust_remote_code=False)
    old, new = (vars(x.get_text_config()) for x in (stored, config))
    if any(old.get(x) != new[x] for x in new if _MOE_SETTING.search(x) and x[0] != "_"):
        return "never"
    return "always" if fuse_moe else "without_stacks"


def _prepare_config(config: Any, fuse_moe: bool) -> Any:
    config = deepcopy(config)
    for part in (config, config.get_text_config(), config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)  # the library reads it from the files
        if fuse_moe and getattr(part, "output_router_logits", False):
            part.output_router_logits = False  # left on by training
    return config


@contextmanager
def _running(job: Job, progress: bool) -> Iterator[None]:
    def quiet(factory: Any, arguments: Any, keywords: Any) -> Any:
        return factory(*arguments, **keywords | {"disable": True})

    token, hook = JOB.set(job), None if progress else logging.set_tqdm_hook(quiet)
    try:
        yield
    finally:
        JOB.reset(token)
        if not progress:
            logging.set_tqdm_hook(hook)


def _split_off_file(name: Any, gguf_file: str | None) -> tuple[Any, str | None]:
    """transformers takes a GGUF file as its folder and its name."""
    if gguf_file is None and os.path.isfile(name):
        return str(Path(name).absolute().parent), Path(name).name
    return name, gguf_file


def _load(load: Any, kind: Any, name: Any, *arguments: Any, **keywords: Any) -> Any:
    """Has the library open the files, and transformers' `load` do the rest with the quantizer."""
    options: MircudaConfig = keywords.pop("quantization_config")
    for refused in _REFUSED.split():
        if keywords.pop(refused, None) is not None:
            raise UnsupportedError(f"{refused}: mircuda does not load a model with this keyword")
    hub = {key: keywords.pop(key, default) for key, default in HUB_KEYWORDS.items()}
    name, gguf_file = _split_off_file(name, keywords.pop("gguf_file", None))
    for_adapter = keywords.pop("adapter_kwargs", None) or {}
    adapter, name, for_adapter = maybe_load_adapters(name, dict(hub), **for_adapter)
    adapter_name = keywords.pop("adapter_name", "default")
    folder, checkpoint = open_checkpoint(name, hub, gguf_file)
    if not adapter and (folder / "adapter_config.json").exists():
        warnings.warn(f"{folder}: its adapter is not applied, as that needs peft", stacklevel=3)

    dtypes = keywords.pop("dtype", None), keywords.pop("torch_dtype", None)
    dtype = _choose_dtype(dtypes[0] or dtypes[1], checkpoint)
    device_map, max_memory = keywords.pop("device_map", None), keywords.pop("max_memory", None)
    trusted, config = keywords.pop("trust_remote_code", None), keywords.pop("config", None)
    generation_config = keywords.pop("generation_config", None)
    if isinstance(checkpoint, GgufCheckpoint):
        if kind.config_class.model_type != (stored := checkpoint.config["model_type"]):
            raise ArgumentError(
                f"{kind.__name__}: the GGUF file holds a {stored}; use mircuda.from_pretrained"
            )
        if config is None:
            config, keywords = _gguf_config(checkpoint, return_unused_kwargs=True, **keywords)
        elif gguf_file and getattr(config, "name_or_path", None) == str(name):
            config = _gguf_config(checkpoint, **_changes_to_gguf(config, folder, gguf_file))
    if not isinstance(config, PreTrainedConfig):
        config, keywords = kind.config_class.from_pretrained(
            config or folder, return_unused_kwargs=True, **keywords
        )
    attention = keywords.get("attn_implementation") or config._attn_implementation
    fusing: Fusing = "never"
    if checkpoint.blocks:
        fusing = _choose_fusing(config, folder, checkpoint, options.fuse_moe)
    job = Job(checkpoint, "cuda" if device_map is None else device_map, max_memory, fusing)
    with _running(job, options.progress):
        result = load(
            kind,
            None,
            *arguments,
            config=_prepare_config(config, options.fuse_moe),
            state_dict=job.state_dict,
            quantization_config=options,
            dtype=dtype,
            device_map="cpu",
            **keywords,
        )
        model = result[0] if isinstance(result, tuple) else result
        model.name_or_path = model.config.name_or_path = str(name)
        if device_map is None:
            del model.hf_device_map  # a pipeline would refuse its `device`
        # A GGUF file's special tokens are in the config, and its folder may hold other models.
        has_own = generation_config is not None or not isinstance(checkpoint, GgufCheckpoint)
        if model.can_generate() and has_own:
            local = HUB_KEYWORDS | {"trust_remote_code": trusted}
            model.adjust_generation_fn(generation_config, False, None, str(folder), **local)
        if attention is None:
            avoid_cudnn(model)
        if adapter:
            for_adapter = {key: x for key, x in hub.items() if x} | for_adapter
            model.load_adapter(str(adapter), adapter_name, adapter_kwargs=for_adapter)
    return result


def _install() -> None:
    """transformers gives a checkpoint only to the quantizer that its config.json names.

    Nor does it tell a quantizer how to fetch further files. So calls with a MircudaConfig, and no
    others, take a detour. The function is changed in place, as a call that names MircudaConfig in
    its arguments has found it before this module is imported.
    """
    theirs = PreTrainedModel.from_pretrained.__func__
    code = theirs.__code__
    load = FunctionType(code, theirs.__globals__, None, theirs.__defaults__, theirs.__closure__)
    load.__kwdefaults__, load.__annotations__ = theirs.__kwdefaults__, theirs.__annotations__

    def choose(cls: Any, pretrained_model_name_or_path: Any, *more: Any, **keys: Any) -> Any:
        if isinstance(keys.get("quantization_config"), MircudaConfig):
            return _load(load, cls, pretrained_model_name_or_path, *more, **keys)
        return load(cls, pretrained_model_name_or_path, *more, **keys)

    def from_pretrained(*arguments: Any, _choose: Any, **keywords: Any) -> Any:
        return _choose(*arguments, **keywords)  # runs with their globals, so it can name none

    theirs.__code__ = from_pretrained.__code__.replace(co_freevars=code.co_freevars)
    theirs.__kwdefaults__, theirs.__wrapped__ = {"_choose": choose}, load


_install()


def _choose_class(name: Any, keywords: dict[str, Any]) -> Any:
    hub = {key: keywords.get(key, default) for key, default in HUB_KEYWORDS.items()}
    name, gguf_file = _split_off_file(name, keywords.get("gguf_file"))
    _, name, _ = maybe_load_adapters(name, dict(hub))
    if gguf_file or has_only_gguf(Path(name, hub["subfolder"] or "")):
        _, checkpoint = open_checkpoint(name, hub, gguf_file)
        if isinstance(checkpoint, GgufCheckpoint):
            return getattr(transformers, checkpoint.config["architectures"][0])
    config = keywords.get("config")
    if not isinstance(config, PreTrainedConfig):
        trusted = keywords["trust_remote_code"]
        try:
            config = _read_config(config or name, trust_remote_code=trusted, **hub)
        except (OSError, ValueError):
            if is_hub_id(name):
                ask_for_gguf_file(name, hub)
            raise
    remote = getattr(config, "auto_map", {}) if keywords["trust_remote_code"] else {}
    if own := [x for x in remote if x.startswith("AutoModel") and hasattr(transformers, x)]:
        return getattr(transformers, min(own, key=lambda x: (x != "AutoModelForCausalLM", -len(x))))
    named = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    has_task = named and re.search("For(?!CausalLM|ConditionalGeneration)[A-Z]", named.__name__)
    is_causal = (
        type(config) in AutoModelForCausalLM._model_mapping and not config.is_encoder_decoder
    )
    # An Auto class would read the config again, and so refuse Kimi K2.
    if named and (has_task or not is_causal or config.model_type == "deepseek_v3"):
        return named
    others = (transformers.AutoModelForImageTextToText, transformers.AutoModelForSeq2SeqLM)
    fitting = (x for x in others if not is_causal and type(config) in x._model_mapping)
    return next(fitting, AutoModelForCausalLM)


def from_pretrained(
    name_or_path: str | os.PathLike[str], *, model_class: Any = None, **keywords: Any
) -> Any:
    """A transformers model whose quantized layers and experts run on mircuda.

    Args:
        name_or_path: A Hub id, a folder or a GGUF file.
        model_class: A class of transformers, if not the one that the checkpoint calls for.
        keywords: Those of MircudaConfig, and those of transformers' from_pretrained.
    """
    names = inspect.signature(MircudaConfig).parameters
    options = MircudaConfig(**{key: keywords.pop(key) for key in names if key in keywords})
    keywords = {"device_map": "cuda", "trust_remote_code": False} | keywords
    if not is_hub_id(name_or_path) and not os.path.exists(name_or_path):
        Checkpoint(name_or_path)  # says what is wrong with the path
    model_class = model_class or _choose_class(name_or_path, keywords)
    return model_class.from_pretrained(name_or_path, quantization_config=options, **keywords)
