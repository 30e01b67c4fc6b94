"""The keys of a GGUF file that start with its architecture."""

from typing import Any

from .._checkpoint import Checkpoint
from .._library import ArgumentError, UnsupportedError

REQUIRED: Any = object()


class Keys:
    """Remembers which were asked for, since any other may change what the model computes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.architecture = str(checkpoint.setting("general.architecture"))
        self._asked: set[str] = set()

    def name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def any(self, key: str) -> Any:
        self._asked.add(self.name(key))
        return self.checkpoint.setting(self.name(key))

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """A list with an entry for each layer counts as one value if they all agree."""
        value = self.any(key)
        if isinstance(value, list) and len(set(value)) > 1:
            raise UnsupportedError(f"{self.name(key)}: differs from layer to layer")
        value = value[0] if isinstance(value, list) else value
        if value is None and default is not REQUIRED:
            return default
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ArgumentError(f"{self.name(key)}: expected {kind.__name__}, got {value!r}")
        # F32 holds 1e-5 as 9.9999997e-6.
        return float(f"{value:.7g}") if kind is float else value

    def count(self, key: str, default: Any = REQUIRED, most: int = 1 << 24) -> int:
        count: int = self.get(key, int, default)
        if not 1 <= count <= most:
            raise ArgumentError(f"{self.name(key)}: expected 1 to {most}, got {count}")
        return count

    def expect(self, key: str, *allowed: object) -> None:
        """That it is absent, or one of these."""
        if (value := self.any(key)) not in (None, *allowed):
            raise UnsupportedError(f"{self.name(key)}: expected {allowed[0]!r}, got {value!r}")

    def refuse_others(self) -> None:
        for name in self.checkpoint.settings:
            if name.startswith(self.name("")) and name not in self._asked:
                raise UnsupportedError(f"{name}: mircuda does not know what this key does")
