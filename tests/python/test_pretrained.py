"""A real model, quantized by a real quantizer: pytest test_pretrained.py --model FOLDER"""

from pathlib import Path

import pytest
from models import assert_logits_match, load
from transformers import AutoTokenizer

PROMPT = "Once upon a time, in a small town by the sea, there was a"
TEXT = Path(__file__).parents[2] / "docs/formats.md"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pretrained_model_generates_text(device, request, tmp_path, dtype):
    if not request.config.getoption("--model"):
        pytest.skip("no --model")
    folder = Path(request.config.getoption("--model"))
    model = load(folder, device, dtype=dtype, max_tokens=64)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(PROMPT, return_tensors="pt").to(device)
    ids = model.generate(**inputs, min_new_tokens=24, max_new_tokens=24, do_sample=False)
    text = tokenizer.decode(ids[0], skip_special_tokens=True)
    print(repr(text))
    assert text.startswith(PROMPT) and len(text) > len(PROMPT)
    # Enough tokens that the rounding of no single one decides the comparison.
    ids = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :1024]
    assert_logits_match(model, folder, tmp_path, ids.view(8, -1))
