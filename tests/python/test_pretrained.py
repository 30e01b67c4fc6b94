"""A real model, quantized by a real quantizer: pytest -k pretrained --model FOLDER"""

from pathlib import Path

import pytest
from models import assert_logits_match, load
from transformers import AutoTokenizer

TEXT = "Once upon a time, in a small town by the sea, there was a"


def test_pretrained_model_generates_text(device, request, tmp_path):
    if not request.config.getoption("--model"):
        pytest.skip("no --model")
    folder = Path(request.config.getoption("--model"))
    model, tokenizer = load(folder, device, max_tokens=64), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(TEXT, return_tensors="pt").to(device)
    ids = model.generate(**inputs, min_new_tokens=24, max_new_tokens=24, do_sample=False)
    text = tokenizer.decode(ids[0], skip_special_tokens=True)
    print(repr(text))
    assert text.startswith(TEXT) and len(text) > len(TEXT)
    assert_logits_match(model, folder, tmp_path, ids)
