"""Attention against PyTorch's own, and as an op."""

import mircuda
import pytest
import torch
from quantizer import error
from test_layers import exact, tokens
from torch.nn import functional

HEADS, KV_HEADS, PAGE = 8, 2, 16
CASES = {
    "plain": {"head_size": 64},
    "llama": {"head_size": 128, "rotary_size": 128, "follows_projection": True},
    "gemma": {
        "head_size": 256,
        "rotary_size": 256,
        "norm_epsilon": 0.25,
        "norm_adds_one": True,
        "window": 40,
        "scale": 0.05,
    },
    "sinks": {"head_size": 64, "rotary_size": 64, "sinks_dtype": torch.float32, "window": 17},
    "pairs": {
        "head_size": 96,
        "rotary_size": 32,
        "rotary_pairs": True,
        "soft_cap": 1.5,
        "dtype": torch.float16,
    },
}


class Problem:
    """Whole sequences, of which the caches hold all but the new tokens."""

    def __init__(self, device, lengths, new, **options):
        self.options, self.lengths, self.new = options, lengths, new
        size, dtype = options["head_size"], options.get("dtype", torch.bfloat16)
        self.attention = mircuda.Attention(
            heads=HEADS, kv_heads=KV_HEADS, device=device, max_new_tokens=max(new), **options
        )
        room = -(-max(lengths) // PAGE) * PAGE
        self.more = {}
        if options.get("rotary_size"):
            turns = 7 * torch.rand(room, options["rotary_size"] // 2, device=device)
            self.more["angles"] = torch.cat((turns.cos(), turns.sin()), 1)
        for name in ("query", "key") if "norm_epsilon" in options else ():
            self.more[f"{name}_norm_weight"] = tokens(device, size, dtype=dtype) / 4
        if "sinks_dtype" in options:
            self.more["sinks"] = 2 * torch.randn(HEADS, device=device)
        whole = [tokens("cpu", x, HEADS + 2 * KV_HEADS, size, dtype=dtype) for x in lengths]
        self.before = torch.full((2, len(lengths), room, KV_HEADS, size), torch.nan, dtype=dtype)
        self.after, outputs = self.before.clone(), []
        for index, (x, length, count) in enumerate(zip(whole, lengths, new, strict=True)):
            query, key, value = x.float().split((HEADS, KV_HEADS, KV_HEADS), 1)
            pair = torch.stack((self.prepare("key", key), value))
            self.before[:, index, : length - count] = pair[:, : length - count]
            self.after[:, index, :length] = pair
            outputs.append(self.attend(self.prepare("query", query), *pair)[length - count :])
        self.expected = torch.cat(outputs)
        qkv = torch.cat([x[len(x) - count :] for x, count in zip(whole, new, strict=True)])
        self.qkv = qkv.to(device).split((HEADS, KV_HEADS, KV_HEADS), 1)
        self.on_device = torch.tensor(lengths, dtype=torch.int32, device=device)

    def prepare(self, name, x):
        if (weight := self.more.get(f"{name}_norm_weight")) is not None:
            x = functional.rms_norm(x, weight.shape, exact(weight) + 1, 0.25)
        if not (size := self.options.get("rotary_size")):
            return x
        turns = torch.complex(*exact(self.more["angles"])[: len(x), None].chunk(2, -1))
        axis = -1 if self.options.get("rotary_pairs") else -2
        parts = x[..., :size].unflatten(-1, (-1, 2) if axis == -1 else (2, -1)).unbind(axis)
        turned = torch.complex(*parts) * turns
        turned = torch.stack((turned.real, turned.imag), axis).flatten(-2)
        return torch.cat((turned, x[..., size:]), -1)

    def attend(self, query, key, value):
        """A sink is one more key of zeros, and the soft cap a bias."""
        query, key, value = (x.transpose(0, 1) for x in (query, key, value))
        key, value = (x.repeat_interleave(HEADS // KV_HEADS, 0) for x in (key, value))
        length, scale = query.shape[1], self.options.get("scale", query.shape[2] ** -0.5)
        bias = torch.zeros(HEADS, length, length)
        if cap := self.options.get("soft_cap"):
            scores = query @ key.mT * scale
            bias = cap * (scores / cap).tanh() - scores
        seen = torch.ones(length, length).tril().triu(1 - self.options.get("window", length))
        sinks = exact(self.more.get("sinks", torch.full((HEADS,), -torch.inf)))
        bias = torch.cat((bias + seen.log(), sinks.view(-1, 1, 1).expand(-1, length, 1)), 2)
        key, value = (functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
        output = functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        return output.transpose(0, 1)

    def caches(self):
        """With the heads outermost, as transformers has them."""
        both = self.before.to(self.on_device.device).transpose(2, 3).contiguous()
        return [x.clone().transpose(1, 2) for x in both]

    def assert_right(self, output, caches):
        assert error(output.view_as(self.expected), self.expected) < 8e-3
        after = torch.stack(list(caches)).cpu()
        torch.testing.assert_close(after, self.after, rtol=0.02, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("case", CASES)
def test_contiguous_cache(device, case):
    for lengths in ([700], [1, 130, 47]):
        problem = Problem(device, lengths, [1] * len(lengths), **CASES[case])
        caches, flat = problem.caches(), [x.flatten(1) for x in problem.qkv]
        output = problem.attention(*flat, *caches, problem.on_device, **problem.more)
        problem.assert_right(output, caches)


@pytest.mark.parametrize("case", ["llama", "sinks"])
def test_paged_cache_and_ragged_batch(device, case):
    problem = Problem(device, [100, 0, 4, 33], [3, 0, 4, 1], **CASES[case])
    pages = problem.before.to(device).unflatten(2, (-1, PAGE)).flatten(1, 2)
    order = torch.randperm(pages.shape[1], device=device)
    caches, out = pages[:, order], torch.empty_like(problem.qkv[0]).contiguous()
    output = problem.attention(
        *problem.qkv,
        *caches,
        problem.on_device,
        page_table=order.argsort().view(4, -1).int(),
        token_starts=torch.tensor([0, 3, 3, 7, 8], dtype=torch.int32, device=device),
        angle_ids=torch.tensor([97, 98, 99, 0, 1, 2, 3, 32], device=device),
        out=out,
        **problem.more,
    )
    assert output is out
    problem.assert_right(output, caches[:, order.argsort()].view_as(problem.after))


def test_attention_is_an_op(device):
    problem = Problem(device, [20, 5], [1, 1], **CASES["llama"])
    problem.before.nan_to_num_()
    problem.after.nan_to_num_()
    arguments = (*problem.qkv, *problem.caches(), problem.on_device)
    torch.library.opcheck(
        torch.ops.mircuda.attention, (problem.attention.description, *arguments), problem.more
    )
    caches = problem.caches()
    compiled = torch.compile(problem.attention, fullgraph=True, backend="aot_eager")
    problem.assert_right(compiled(*problem.qkv, *caches, problem.on_device, **problem.more), caches)


def test_bad_attention_calls_are_refused(device):
    problem = Problem(device, [20, 5], [1, 1], **CASES["llama"])
    (query, key, value), (keys, values), lengths = problem.qkv, problem.caches(), problem.on_device
    good = {"query": query, "key": key, "value": value, "key_cache": keys, "value_cache": values}
    good |= {"lengths": lengths, **problem.more}
    refusals = {
        r"key: expected the shape \[2, 2, 128\]": {"key": key[:1]},
        "value: expected the dtype": {"value": value.half()},
        "value_cache: expected the shape": {"value_cache": values[:, :8]},
        "expected equal strides": {"value_cache": values.contiguous()},
        "pages: expected one for each": {"key_cache": keys[:1], "value_cache": values[:1]},
        "lengths: expected the dtype torch.int32": {"lengths": lengths.long()},
        "lengths: expected the device": {"lengths": lengths.to("meta")},
        "page_table: expected the shape": {"page_table": lengths[None]},
        "angle_rows: expected": {"angles": None},
        "angles: expected the shape": {"angles": good["angles"][:, :64]},
        "sinks: expected None": {"sinks": torch.ones(HEADS, device=device)},
        "out: expected the shape": {"out": key.contiguous()},
    }
    for message, change in refusals.items():
        with pytest.raises(mircuda.ArgumentError, match=message):
            problem.attention(**good | change)
    with pytest.raises(mircuda.ArgumentError, match="head_size: expected a multiple of 8"):
        mircuda.Attention(heads=4, head_size=32, device=device)
