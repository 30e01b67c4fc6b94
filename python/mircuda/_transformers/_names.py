"""From a checkpoint's names to a model's, by the conversions that transformers will apply."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def paths_to(name: str) -> Iterator[str]:
    """The name, and then every path above it."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def is_under(name: str, paths: Collection[str]) -> bool:
    return any(path in paths for path in paths_to(name))


class Target(NamedTuple):
    spelling: str  # of the checkpoint's name, as transformers must be given it
    key: str  # in the model; the first of them, where a converter makes several
    converter: Any = None
    pattern: str | None = None  # the converter's source pattern


class Names:
    def __init__(
        self, model: Any, conversions: Sequence[Any], spellings: Callable[[str], Sequence[str]]
    ) -> None:
        conversions = deepcopy(conversions)  # they remember what they have matched
        self._renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self._converters = [x for x in conversions if isinstance(x, WeightConverter)]
        self._by_pattern = {key: x for x in self._converters for key in x.source_patterns}
        self._prefix, self._spellings = model.base_model_prefix, spellings
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.tensors = model.state_dict()

    def tensor(self, name: str) -> Target | None:
        for spelling in self._spellings(name):
            for steps in ((self._renamings, self._converters), ([], [])):
                key, pattern = rename_source_key(spelling, *steps, self._prefix, self.tensors)
                if key in self.tensors:
                    return Target(spelling, key, self._by_pattern.get(pattern), pattern)
        return None

    def _candidates(self, name: str) -> Iterator[str]:
        for spelling in self._spellings(name):
            renamed, _ = rename_source_key(spelling, self._renamings, [])
            yield from (renamed, spelling, f"{self._prefix}.{renamed}")
            yield renamed.removeprefix(f"{self._prefix}.")

    def block(self, name: str) -> str | None:
        """Some renamings of an MoE block's path apply only to its router's weight."""
        for suffix in (".", ".gate.weight"):
            for key in self._candidates(name + suffix):
                if key.removesuffix(suffix) in self.modules and key.endswith(suffix):
                    return key.removesuffix(suffix)
        return None

    def owner(self, name: str) -> str:
        """The innermost of the model's modules that holds the name."""
        paths = (path for key in self._candidates(name) for path in paths_to(key))
        return max((path for path in paths if path in self.modules), key=len, default="")
