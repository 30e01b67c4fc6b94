"""After `mircuda warm`, a process that may not compile finds every kernel that it asks for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from models import LAYERS, QWEN_EXPERTS, save_model

HERE = Path(__file__).parent
COMMAND = ("-c", "import sys; from mircuda._command import main; sys.exit(main())")

# generate() falls back without a failure if a kernel is missing, so this counts what was asked for.
START = """
import ctypes, logging, sys, torch, mircuda
from mircuda import _gpu, _library, _structs
logging.basicConfig(stream=sys.stdout)
logging.getLogger("mircuda").setLevel(logging.INFO)
model = mircuda.from_pretrained(sys.argv[2], device_map=sys.argv[1], max_tokens=2, progress=False)
for batch, options in ((1, {}), (2, {}), (2, {"do_sample": True, "top_k": 5})):
    ids = torch.full((batch, 3), 5, device=model.device)
    model.generate(ids, min_new_tokens=3, max_new_tokens=3, **options)
counters = _structs.JitCounters()
_library.function("jit_get_counters")(_gpu.open_gpu(sys.argv[1]).handle, ctypes.byref(counters))
print(counters.misses, "missing")
"""


def run(*arguments, **settings):
    environment = os.environ | {f"MIRCUDA_{name}": str(x) for name, x in settings.items()}
    command = (sys.executable, *map(str, arguments))
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr


def test_a_cache_only_start_misses_nothing(device, mocked, tmp_path):
    """The model has a dense and an MoE block, a packed embedding and a head that is made exact."""
    settings = QWEN_EXPERTS | {"mlp_only_layers": [0], "head_dim": 64}
    folder = save_model(tmp_path / "model", "qwen3_moe", f"{LAYERS}|embed_tokens$", **settings)
    cache, limits = tmp_path / "cache", ("--max-tokens", 2, "--max-batch", 2)
    status, output, errors = run(*COMMAND, "warm", folder, *limits, CACHE_DIR=cache)
    assert status == 0 and "for Qwen3MoeForCausalLM" in output, errors

    (script := tmp_path / "start.py").write_text(START)
    runner = [HERE / "emulation.py"] if mocked else []
    status, output, errors = run(*runner, script, device, folder, CACHE_DIR=cache, CACHE_ONLY=1)
    assert (status, output) == (0, "0 missing\n"), errors


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("warm", "/no/model", "--arch", "sm_80"), 1, "/no/model"),
        (("warm", ".", "--layers", "--max-batch", 1), 2, "usage: mircuda warm DIR"),
    ],
)
def test_bad_input_is_named(arguments, status, words):
    got, _, errors = run(*COMMAND, *arguments)
    assert got == status and words in errors and "Traceback" not in errors
