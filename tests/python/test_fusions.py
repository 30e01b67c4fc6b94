"""What engines need of the layers: the fused norm, prefetch, given routing, `out`, repacking."""

import dataclasses

import mircuda
import pytest
import torch
from quantizer import MAX_TOKENS, error, random_matrix
from test_layers import BF16_ERROR, K, N, exact, linear_on, random_block, tokens
from torch.nn import functional

EPSILON = 0.25  # large enough to show


def normed(x, weight, adds_one=False):
    return functional.rms_norm(exact(x), (K,), exact(weight) + adds_one, EPSILON)


def moe_on(device, block, **options):
    return mircuda.MoE(block, device=device, max_tokens=MAX_TOKENS, **options)


@pytest.mark.parametrize("adds_one", [False, True])
def test_norm_and_residual_are_fused(device, adds_one):
    (matrix, weight), (block, compute) = random_matrix(K, K), random_block()
    x, norm = tokens(device, 11, K), tokens(device, K)
    options = {"residual": True, "norm_epsilon": EPSILON, "norm_adds_one": adds_one}
    for make, function in ((linear_on, lambda x: x @ weight.T), (moe_on, compute)):
        weights = matrix if make is linear_on else block
        plain = make(device, weights)
        fused = plain.fused(**options)
        assert fused.packed is plain.packed and fused.description != plain.description
        assert fused.fused().description == plain.description
        output = fused(x, x, norm_weight=norm)
        assert torch.equal(output, make(device, weights, **options)(x, x, norm_weight=norm))
        assert error(output, function(normed(x, norm, adds_one)) + exact(x)) < 1e-2
        with pytest.raises(mircuda.ArgumentError, match="norm_weight: expected a device pointer"):
            fused(x, x)
        with pytest.raises(mircuda.ArgumentError, match=r"norm_weight: expected the shape \(128"):
            fused(x, x, norm_weight=norm[:64])


def test_router_keeps_the_epsilon_of_its_own_norm(device):
    changes = {"router_norm_weight": torch.ones(K), "norm_epsilon": 1e-6}
    moe = moe_on(device, dataclasses.replace(random_block()[0], **changes))
    assert moe.fused(norm_epsilon=1e-6).fused().description == moe.description
    with pytest.raises(mircuda.ArgumentError, match="norm_epsilon: expected that of the router"):
        moe.fused(norm_epsilon=EPSILON)


def test_output_in_float32(device):
    (matrix, weight), x = random_matrix(K, N), tokens(device, 3, K)
    output = linear_on(device, matrix).fused(output_dtype=torch.float32)(x)
    assert output.dtype == torch.float32 and error(output, exact(x) @ weight.T) < 1e-4


def test_prefetch_changes_nothing(device):
    layer, later = (linear_on(device, random_matrix(K, n)[0]) for n in (N, 8 * N))
    x = tokens(device, 2, K)
    assert torch.equal(layer(x, prefetch=later.packed), layer(x))
    with pytest.raises(mircuda.ArgumentError, match="prefetch: expected the dtype"):
        layer(x, prefetch=x)


def test_moe_from_scores_and_from_ids(device):
    block, compute = random_block()
    x = tokens(device, 11, K)
    scores = linear_on(device, block.router, output_dtype=torch.float32)(x)
    best, ids = scores.topk(2)
    routing = {"ids": ids.int(), "weights": best.softmax(-1)}
    bare = dataclasses.replace(block, router=None)
    from_scores, from_ids = (moe_on(device, bare, start=start) for start in ("scores", "ids"))
    with torch.autocast(device.type, torch.bfloat16):
        outputs = from_scores(x, scores=scores), from_ids(x, **routing)
    assert max(error(output, compute(exact(x))) for output in outputs) < 1e-2
    refusals = {
        "scores: expected a device pointer": lambda: from_scores(x),
        "ids: expected the dtype": lambda: from_ids(x, **routing | {"ids": ids}),
        "ids, weights: expected None": lambda: from_scores(x, scores=scores, **routing),
        "router": lambda: moe_on(device, bare),
    }
    for message, call in refusals.items():
        with pytest.raises(mircuda.ArgumentError, match=message):
            call()


@pytest.mark.parametrize("compiled", [False, True])
def test_out_may_be_the_residual(device, compiled):
    linear = linear_on(device, random_matrix(K, K)[0], residual=True)
    x = tokens(device, 11, K)
    for layer in (linear, moe_on(device, random_block()[0], residual=True)):
        total = tokens(device, 11, K)
        expected, version = layer(x, total), total._version
        call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
        assert call(x, total, out=total) is total
        assert torch.equal(total, expected) and total._version > version
    table, ids = mircuda.Embedding.tied_to(linear), torch.arange(11, device=device)
    assert torch.equal(table(ids, out=x), table(ids))


@pytest.mark.parametrize("watched", [False, True])
def test_bad_out_is_refused(device, watched):
    layer = linear_on(device, random_matrix(K, K)[0])
    x = tokens(device, 2, K).requires_grad_(watched)
    refusals = {
        "the dtype": tokens(device, 2, K).float(),
        "the shape": tokens(device, 3, 2, K),
        "a contiguous": tokens(device, K, 2).T,
    }
    for message, out in refusals.items():
        with pytest.raises(mircuda.ArgumentError, match=f"out: expected {message}"):
            layer(x, out=out)


def test_linear_is_repacked_in_place(device):
    (old, _), (new, weight), x = random_matrix(K, N), random_matrix(K, N), tokens(device, 2, K)
    layer, twin = linear_on(device, old), linear_on(device, old)
    fused, before = layer.fused(output_dtype=torch.float32), twin(x)
    with pytest.raises(mircuda.ArgumentError):
        layer.repack(random_matrix(K, K)[0])
    assert torch.equal(layer(x), before)
    layer.repack(new)
    assert max(error(y(x), exact(x) @ weight.T) for y in (layer, fused)) < BF16_ERROR
    assert torch.equal(twin(x), before)


def test_moe_is_repacked_in_place(device):
    (old, _), (new, compute), x = random_block(), random_block(), tokens(device, 11, K)
    moe = moe_on(device, old)
    before = moe(x)
    refusals = {
        "block: expected the settings": lambda: moe.repack(dataclasses.replace(new, top_k=1)),
        "router: expected the shapes and formats": lambda: moe.repack(
            dataclasses.replace(new, router=mircuda.Matrix.plain(torch.ones(4, K)))
        ),
        "index: expected one in": lambda: moe.repack_expert(4, new.experts[0]),
    }
    for message, call in refusals.items():
        with pytest.raises(mircuda.ArgumentError, match=message):
            call()
    assert torch.equal(moe(x), before)
    moe.repack(dataclasses.replace(new, experts=[old.experts[0], *new.experts[1:]]))
    assert error(moe(x), compute(exact(x))) > 0.1
    moe.repack_expert(0, new.experts[0])
    assert error(moe(x), compute(exact(x))) < 1e-2
