"""A real model: pytest test_pretrained.py --model FOLDER. As a program, it makes the folder."""

import sys
from pathlib import Path

import pytest
import torch
from generating import FULL_OUTPUT, forced, generate, step_errors
from models import assert_logits_match, dequantized, load, quantize_model
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {"What is the capital of France?": "Paris", "And what is the capital of Italy?": "Rome"}
PROMPT = "Once upon a time, in a small town by the sea, there was a"
TEXT = Path(__file__).parents[2] / "docs/formats.md"


@pytest.fixture
def folder(request):
    if not request.config.getoption("--model"):
        pytest.skip("no --model")
    return Path(request.config.getoption("--model"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pretrained_model_generates_text(device, folder, tmp_path, dtype):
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


def test_pretrained_model_chats_through_the_chain(device, folder, tmp_path):
    model, tokenizer = load(folder, device, max_tokens=64), AutoTokenizer.from_pretrained(folder)
    twins = [dequantized(folder, tmp_path, x).to(device) for x in (torch.float32, model.dtype)]
    chat = []
    for question, expected in QUESTIONS.items():
        chat.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        inputs, start = inputs.to(device), inputs["input_ids"].shape[1]
        ids = generate(model, "chain", **inputs, max_new_tokens=24)
        answer = tokenizer.decode(ids[0, start:], skip_special_tokens=True)
        print(ids[0, :start].tolist(), ids[0, start:].tolist(), repr(answer))
        assert expected in answer
        chat.append({"role": "assistant", "content": answer})
    run = generate(model, "chain", **inputs, max_new_tokens=24, **FULL_OUTPUT)
    truth, theirs = (x.generate(**inputs, **forced(ids)) for x in twins)
    ours, theirs = step_errors(run, truth).mean(), step_errors(theirs, truth).mean()
    print(f"from f32: {ours:.2%}; theirs {theirs:.2%}")
    assert torch.equal(run.sequences, ids) and ours <= 1.05 * theirs


if __name__ == "__main__":
    AutoTokenizer.from_pretrained(NAME).save_pretrained(sys.argv[1])
    AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(sys.argv[1])
    quantize_model(Path(sys.argv[1]))
