"""`mircuda tune` reaches every product that from_pretrained() and generate() prepare."""

import pytest
from models import QWEN_EXPERTS, save_model
from test_warm import COMMAND, HERE, run

START = """
import logging, sys, torch, mircuda
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("mircuda").setLevel(logging.DEBUG)
model = mircuda.from_pretrained(sys.argv[2], device_map=sys.argv[1], max_tokens=1, progress=False)
model.generate(torch.full((1, 2), 5, device=model.device), min_new_tokens=3, max_new_tokens=3)
"""


def test_a_later_start_finds_what_was_tuned(device, mocked, tmp_path):
    if not mocked:
        pytest.skip("a GPU would add only time: tests/tune covers it")
    sizes = {"mlp_only_layers": [0], "head_dim": 64, "intermediate_size": 384}
    folder = save_model(tmp_path / "model", "qwen3_moe", **QWEN_EXPERTS | sizes)
    cache = tmp_path / "cache"
    status, output, errors = run(*COMMAND, "tune", folder, "--tokens", 1, CACHE_DIR=cache)
    assert status == 0 and "self_attn.q_proj+k_proj+v_proj, with norm" in output, errors

    (script := tmp_path / "start.py").write_text(START)
    status, output, errors = run(HERE / "emulation.py", script, device, folder, CACHE_DIR=cache)
    assert status == 0, errors
    tuned = {x.partition(" was tuned")[0] for x in output.splitlines() if " was tuned" in x}
    before = ("128x512", "128x768", "128x256", "128x4")  # q, k and v; gate and up; experts; router
    after = ("256x128", "384x128")  # o; down
    fused = [f"{x} with norm" for x in before] + [f"{x} with residual" for x in after]
    assert tuned >= {*before, *after, *fused, "128x128"}
