"""Every model type with experts runs them on mircuda as transformers does, or is refused."""

import inspect
from functools import partial

import mircuda
import pytest
import torch
from mircuda._transformers._adapters import Experts
from models import load, prompt
from moe_models import CLASSES, save_quantized, token_errors

REFUSED = dict.fromkeys(
    ("aria", "aria_text", "dbrx", "jetmoe", "longcat_flash"), "does not follow .* interface"
)


def first(result):
    return result[0] if isinstance(result, tuple) else result


def logits_of(model, ids):
    names = {"input_ids", "decoder_input_ids"} & set(inspect.signature(model.forward).parameters)
    return model(**dict.fromkeys(names, ids.to(model.device))).logits


def record_calls(model, ids):
    """The logits, and the arguments and output of every module."""
    calls = {}

    def record(path, _, given, result):
        if torch.is_tensor(output := first(result)):
            calls[path] = (given, output.clone())

    for path, module in model.named_modules():
        module.register_forward_hook(partial(record, path))
    return logits_of(model, ids), calls


def check_experts(model, calls):
    """Each gets its twin's input, as its fault may be small in the logits. Gives their kinds."""
    kinds = set()
    for path, module in model.named_modules():
        inner = getattr(module, "moe", module)
        if path not in calls or not isinstance(inner, mircuda.MoE):
            continue
        (hidden, *more), expected = calls[path]
        if type(module).__name__ != "RoutingExperts":  # it takes its router's input instead of ids
            given = [hidden.to(model.device, model.dtype), *(x.to(model.device) for x in more)]
            errors = token_errors(first(module(*given)), expected)
            # Rounding may send a token with a near tie to another expert, unless ids are given.
            assert (errors.max() if isinstance(module, Experts) else errors.quantile(0.8)) < 0.02
        kinds.add("from ids" if isinstance(module, Experts) else "fused")
    return kinds


def test_few_are_refused():
    assert REFUSED.keys() < CLASSES.keys() and len(CLASSES) - len(REFUSED) >= 52


@pytest.mark.parametrize("model_type", CLASSES)
def test_moe_model(device, tmp_path, model_type):
    folder, twin = save_quantized(model_type, tmp_path)
    if model_type in REFUSED:
        with pytest.raises(mircuda.UnsupportedError, match=REFUSED[model_type]):
            load(folder, device)
        return
    ids = prompt(2, 8)
    expected, calls = record_calls(twin, ids)
    for fuse_moe in (True, False):
        model = load(folder, device, fuse_moe=fuse_moe)
        assert type(model).__name__ == type(twin).__name__
        assert model.num_parameters() == twin.num_parameters() or fuse_moe
        kinds = check_experts(model, calls)
        error = token_errors(logits_of(model, ids), expected).median()
        print(model_type, sorted(kinds), f"{error:.2%}")
        assert kinds and error < 0.05
        if "fused" not in kinds:
            break
