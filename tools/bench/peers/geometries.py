"""The configs in models/, which `mircuda bench model` reads too."""

import json
from pathlib import Path
from typing import Any

FILES = {path.stem: path for path in sorted(Path(__file__).with_name("models").glob("*.json"))}
MODELS: dict[str, dict[str, Any]] = {
    name: json.loads(path.read_text()) for name, path in FILES.items()
}
