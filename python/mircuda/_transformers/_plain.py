"""Which of a model's unquantized layers `quantize=` applies to."""

import re
from typing import Any

from torch import nn

from ._names import is_under

# A rounded router would choose other experts.
ROUTER = re.compile(r"\.(gate|router|\w+_gate)(\.|$)")


def paths_to_quantize(model: Any) -> set[str]:
    """The linear layers within the language model's blocks, which leaves out its head."""
    is_multimodal = model.config.get_text_config() is not model.config
    ours = set((model.get_decoder() if is_multimodal else model).modules())
    modules = {path: x for path, x in model.named_modules() if x in ours}
    stacks = {path for path, x in modules.items() if isinstance(x, nn.ModuleList)}
    return {
        path
        for path, x in modules.items()
        if isinstance(x, nn.Linear) and is_under(path, stacks) and not ROUTER.search(path)
    }
