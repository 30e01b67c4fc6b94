"""Opens a folder, or fetches from the Hub the files that the library reads."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import snapshot_download

from .._checkpoint import Checkpoint
from .._library import ArgumentError, FileError

# transformers' keywords for finding files, with their defaults.
HUB_KEYWORDS = {
    **dict.fromkeys(("cache_dir", "proxies", "revision", "token")),
    "force_download": False,
    "local_files_only": False,
    "subfolder": "",
}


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


def open_checkpoint(
    name: str | os.PathLike[str], hub: Mapping[str, Any]
) -> tuple[Path, Checkpoint]:
    subfolder = Path(hub["subfolder"] or "")
    if not is_hub_id(name):
        return Path(name, subfolder), Checkpoint(Path(name, subfolder))
    options = {key: x for key, x in hub.items() if key not in ("subfolder", "proxies")}

    def download(*patterns: str, ignored: Sequence[str] = ("*/*", "consolidated*")) -> Path:
        allow, ignore = ([str(subfolder / x) for x in each] for each in (patterns, ignored))
        folder = snapshot_download(
            str(name), allow_patterns=allow, ignore_patterns=ignore, **options
        )
        return Path(folder, subfolder)

    # The settings alone show an unsupported format, before gigabytes are fetched.
    _check_settings(download("*.json"), str(name))
    # The files left out are mostly further copies of the model, but the library may want one.
    folder = download("*.json", "*.safetensors")
    with suppress(FileError):
        return folder, Checkpoint(folder)
    folder = download("*.json", "*.safetensors", ignored=())
    return folder, Checkpoint(folder)
