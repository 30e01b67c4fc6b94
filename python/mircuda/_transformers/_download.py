"""Opens a folder, or fetches from the Hub the files that the library reads."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from .._checkpoint import Checkpoint
from .._gguf import GgufCheckpoint, is_gguf, open_gguf
from .._library import ArgumentError, FileError

# transformers' keywords for finding files, with their defaults.
HUB_KEYWORDS = {
    **dict.fromkeys(("cache_dir", "proxies", "revision", "token")),
    "force_download": False,
    "local_files_only": False,
    "subfolder": "",
}
_GGUF_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def _check_settings(folder: Path, name: str) -> None:
    """Lets the library read them beside a file without tensors."""
    with TemporaryDirectory() as scratch, suppress(FileError, ArgumentError):
        (probe := Path(scratch, name)).mkdir(parents=True)
        for file in folder.glob("*.json"):
            (probe / file.name).symlink_to(file.absolute())
        (probe / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
        Checkpoint(probe)


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    fits = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    return bool(fits) and not os.path.exists(name)


def has_only_gguf(folder: Path) -> bool:
    suffixes = {x.suffix.lower() for x in folder.glob("*")}
    return ".gguf" in suffixes and ".safetensors" not in suffixes


def ask_for_gguf_file(name: str, hub: Mapping[str, Any]) -> None:
    """Raises if the repository has GGUF files, each of which takes gigabytes."""
    files: list[str] = []
    if not hub["local_files_only"]:
        with suppress(HfHubHTTPError, OSError):  # the caller has a better message
            files = list_repo_files(name, revision=hub["revision"], token=hub["token"])
    models = {_GGUF_PART.sub("-00001", x) for x in files if x.endswith(".gguf")}
    if choices := sorted(x for x in models if "mmproj" not in x):
        raise ArgumentError(f"gguf_file: expected one of {choices} from {name}") from None


def open_checkpoint(
    name: str | os.PathLike[str], hub: Mapping[str, Any], gguf_file: str | None = None
) -> tuple[Path, Checkpoint]:
    """With its folder."""
    subfolder = Path(hub["subfolder"] or "")
    if not is_hub_id(name):
        folder = Path(name, subfolder)
        if gguf_file:
            return folder, open_gguf(folder / gguf_file)
        checkpoint = Checkpoint(folder)
        return folder, GgufCheckpoint(checkpoint) if is_gguf(checkpoint) else checkpoint
    options = {key: x for key, x in hub.items() if key not in ("subfolder", "proxies")}

    def download(*patterns: str, ignored: Sequence[str] = ("*/*", "consolidated*")) -> Path:
        allow, ignore = ([str(subfolder / x) for x in each] for each in (patterns, ignored))
        folder = snapshot_download(
            str(name), allow_patterns=allow, ignore_patterns=ignore, **options
        )
        return Path(folder, subfolder)

    if gguf_file:
        folder = download(_GGUF_PART.sub("-*", glob.escape(gguf_file)), ignored=())
        return folder, open_gguf(folder / gguf_file)
    # The settings alone show an unsupported format, before gigabytes are fetched.
    _check_settings(download("*.json"), str(name))
    # The files left out are mostly further copies of the model, but the library may want one.
    folder = download("*.json", "*.safetensors")
    with suppress(FileError):
        return folder, Checkpoint(folder)
    folder = download("*.json", "*.safetensors", ignored=())
    if not any(folder.rglob("*.safetensors")):
        ask_for_gguf_file(str(name), hub)
    return folder, Checkpoint(folder)
