"""Makes a loaded model answer the calls that the ecosystem expects of any transformers model."""

from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from .._generate import _entry
from .._library import UnsupportedError
from .._module import Fixed, ask_sealed_first, guard_loading, refuse_saving


class Counts(NamedTuple):
    """Of the parameters that packed weights stand for."""

    total: int
    embeddings: int


@cache
def _subclass(kind: Any) -> type:
    """A wrapper on the model itself would be a cycle, which delays the freeing of its memory."""

    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        counts: Counts = self._mircuda_counts
        packed = 0 if only_trainable else counts.total - exclude_embeddings * counts.embeddings
        return int(kind.num_parameters(self, only_trainable, exclude_embeddings) + packed)

    def load_adapter(self: Any, *arguments: Any, **keywords: Any) -> Any:
        before = set(getattr(self, "peft_config", ()))
        try:
            report = kind.load_adapter(self, *arguments, **keywords)
            # transformers would only log the parts of the adapter that found no place.
            ask_sealed_first(self, dict.fromkeys(report.unexpected_keys), "")
        except UnsupportedError:
            for name in set(getattr(self, "peft_config", ())) - before:
                self.delete_adapter(name)
            raise
        return report

    # transformers finds a model's source and its registered outputs by these names.
    names = ("__module__", "__qualname__", "__doc__", "config_class")
    members = {name: getattr(kind, name) for name in names} | _entry.overrides(kind)
    members |= {"num_parameters": num_parameters, "load_adapter": load_adapter}
    members |= dict.fromkeys(("save_pretrained", "push_to_hub"), refuse_saving)
    # transformers refuses these for every quantized model, even where they change nothing.
    members |= {"half": nn.Module.half, "float": nn.Module.float}
    # The first parameter, by which transformers goes, may now be one that it keeps in f32.
    members["dtype"] = property(lambda self: self.mircuda_guard.dtype)
    return type(kind.__name__, (kind,), members)


def _keep_ties(model: Any) -> None:
    """Leaves tie_weights() only the ties that hold: packed weights are shared already."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    held = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if target in tensors and tensors[target] is tensors.get(source)
    }
    for path, part in model.named_modules():
        if isinstance(part, PreTrainedModel):
            prefix = f"{path}." if path else ""
            own = {
                target.removeprefix(prefix): source.removeprefix(prefix)
                for target, source in held.items()
                if target.startswith(prefix) and source.startswith(prefix)
            }
            part._tied_weights_keys, part.all_tied_weights_keys = own, dict(own)


def settle(model: Any, dtype: torch.dtype, counts: Counts) -> None:
    _keep_ties(model)
    # It comes first, so that a refusal comes before anything has been changed or written.
    devices = {x.device for x in chain(model.parameters(), model.buffers())}
    model._modules = {"mircuda_guard": Fixed(devices, dtype).eval(), **model._modules}
    guard_loading(model)
    model._mircuda_counts = counts
    model.__class__ = _subclass(model.__class__)
