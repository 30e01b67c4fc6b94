"""What the tests of generate() share: which way a call took, and transformers' loop beside it."""

import logging
from contextlib import contextmanager
from unittest import mock

import torch
from mircuda._generate import _cuda, _loop
from models import prompt

WIDE = {"head_dim": 64}  # the least that Attention takes
FULL_OUTPUT = {"return_dict_in_generate": True, "output_logits": True}


@contextmanager
def watching(owner, name):
    """Gives the arguments of every call."""
    calls, function = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *x: (calls.append(x), function(*x))[1]):
        yield calls


def captures():
    return watching(_cuda.Recorder, "record")


def generate(model, way, *arguments, seed=1, **options):
    """Asserts that the call takes the "chain", the "forward" graph or transformers' "loop"."""
    logging.getLogger("mircuda").setLevel(logging.INFO)  # a failure then shows the reasons
    torch.manual_seed(seed)
    with watching(_loop, "generate") as calls:
        result = model.generate(*arguments, **options)
    taken = type(calls[0][2]).__name__.removesuffix("Stepper").lower() if calls else "loop"
    assert taken == way
    return result


def reference(model, *arguments, **options):
    return generate(model, "loop", *arguments, disable_compile=True, **options)


def left_padded(device, *lengths):
    ids = prompt(len(lengths), max(lengths))
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def forced(sequences):
    """Options under which transformers' loop follows given tokens, and so has logits to compare."""

    def follow(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, sequences[:, ids.shape[1], None], 0)

    return {"logits_processor": [follow], "max_length": sequences.shape[1], **FULL_OUTPUT}


def step_errors(run, expected):
    """For each step and row, the relative error of the logits."""
    ours, theirs = torch.stack(run.logits), torch.stack(expected.logits)
    return torch.linalg.norm(ours - theirs, dim=-1) / torch.linalg.norm(theirs, dim=-1)
