"""Linear, Embedding, MoE and Head, called eagerly."""

import copy
import dataclasses
import gc
import pickle
import weakref

import mircuda
import pytest
import torch
from quantizer import MAX_TOKENS, error, random_matrix
from torch.nn import functional

K, N = 128, 192
BF16_ERROR = 4e-3


def linear_on(device, *matrices, **options):
    return mircuda.Linear(*matrices, device=device, max_tokens=MAX_TOKENS, **options)


def tokens(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def exact(tensor):
    return tensor.float().cpu()


def random_block(count=4):
    """A Block, and a function that computes it in f32."""
    router, scorer = random_matrix(K, count)
    pairs = [[random_matrix(K, K) for _ in range(3)] for _ in range(count)]
    experts = [mircuda.Expert(*(matrix for matrix, _ in expert)) for expert in pairs]

    def compute(x):
        weights, ids = (x @ scorer.T).topk(2)
        weights = torch.zeros(*x.shape[:-1], count).scatter(-1, ids, weights.softmax(-1))
        return sum(
            weights[..., e, None] * (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
            for e, ((_, gate), (_, up), (_, down)) in enumerate(pairs)
        )

    return mircuda.Block(router=router, experts=experts, top_k=2, renormalize=True), compute


@pytest.fixture
def layer(device):
    return linear_on(device, random_matrix(K, N)[0])


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (3, 7)])
def test_linear_takes_any_batch_shape(device, shape):
    bias = torch.randn(N)
    matrix, weight = random_matrix(K, N, bias, device)
    x = tokens(device, *shape, K)
    output = linear_on(device, matrix)(x)
    assert (output.dtype, output.device) == (x.dtype, x.device)
    assert error(output, exact(x) @ weight.T + bias) < BF16_ERROR


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 6e-4), (torch.float32, 1e-5)])
def test_linear_in_other_types(device, dtype, bound):
    matrix, weight = random_matrix(K, N)
    x = tokens(device, 3, K, dtype=dtype)
    assert error(linear_on(device, matrix, dtype=dtype)(x), exact(x) @ weight.T) < bound


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_types_of_plain_layers(device, dtype):
    (matrix, weight), (block, compute) = random_matrix(K, K), random_block()
    adding = linear_on(device, matrix, residual=True)
    moe = mircuda.MoE(block, device=device, max_tokens=MAX_TOKENS)
    head = mircuda.Head(tokens(device, 1000, K), max_tokens=MAX_TOKENS)
    x = tokens(device, 2, K).float()
    with torch.autocast(device.type, dtype):
        outputs = [
            adding(x, x),
            torch.compile(adding, fullgraph=True, backend="eager")(x, x),
            moe(x),
        ]
        logits, rows = head(x)[1], mircuda.Embedding.tied_to(adding)(x.argmax(1))
        with pytest.raises(mircuda.ArgumentError, match="input: expected the dtype"):
            moe(x.double())
    added = exact(x) @ weight.T + exact(x)
    for output, expected in zip(outputs, (added, added, compute(exact(x))), strict=True):
        assert output.dtype == dtype and error(output, expected) < 1e-2
    assert torch.equal(logits, head(x.bfloat16())[1]) and rows.dtype == torch.bfloat16


def test_no_tokens(device, layer):
    assert layer(tokens(device, 2, 0, K)).shape == (2, 0, N)


def test_strided_and_unaligned_inputs(device, layer):
    views = [
        tokens(device, K, 4).T,
        tokens(device, 4, 2 * K)[:, ::2],
        tokens(device, 4, K + 3)[:, 3:],
        tokens(device, 1, K).expand(4, K),
        tokens(device, 4 * K + 1)[1:].view(4, K),
    ]
    for view in views:
        assert torch.equal(layer(view), layer(view.clone(memory_format=torch.contiguous_format)))


def test_joined_gated_and_residual(device):
    (gate, gate_weight), (up, up_weight) = random_matrix(K, N), random_matrix(K, N)
    x, residual = tokens(device, 11, K), tokens(device, N, 11).T
    first, second = exact(x) @ gate_weight.T, exact(x) @ up_weight.T
    assert error(linear_on(device, gate, up)(x), torch.cat((first, second), 1)) < BF16_ERROR
    output = linear_on(device, gate, up, activation="silu", residual=True)(x, residual)
    assert error(output, functional.silu(first) * second + exact(residual)) < 2 * BF16_ERROR


def test_shards(device):
    bias = torch.randn(N)
    matrix, weight = random_matrix(K, N, bias)
    x = tokens(device, 2, K)
    expected = exact(x) @ weight.T + bias
    rows = matrix.rows(range(16, 160)).rows(range(8, 72))
    assert error(linear_on(device, rows)(x), expected[:, 24:88]) < BF16_ERROR
    parts = (range(40), range(40, K))
    total = sum(exact(linear_on(device, matrix, columns=p)(x[:, p.start : p.stop])) for p in parts)
    assert error(total, expected) < BF16_ERROR


def test_a_shard_with_another_bias(device):
    matrix, weight = random_matrix(128, 64, bias=torch.ones(64))
    shard, bias, x = matrix.rows(range(16, 48)), torch.randn(32), torch.randn(3, 128).bfloat16()
    for given in (None, bias):
        layer = mircuda.Linear(shard.with_bias(given), device=device, max_tokens=MAX_TOKENS)
        expected = functional.linear(x.float(), weight[16:48], given)
        assert error(layer(x.to(device)), expected) < 0.01
    with pytest.raises(mircuda.ArgumentError, match=r"bias: expected \[64\]"):
        matrix.with_bias(bias)


def test_embedding_alone_and_tied(device):
    matrix, weight = random_matrix(K, N)
    ids = torch.randint(N, (5, 3))
    head = linear_on(device, matrix)
    tied = mircuda.Embedding.tied_to(head)
    assert tied.packed is head.packed
    del head
    for table in (mircuda.Embedding(matrix, device=device), tied):
        for dtype in (torch.int64, torch.int32):
            assert error(table(ids.to(device, dtype).T), weight[ids.T]) < BF16_ERROR


def test_moe_whole_and_in_shards(device):
    block, compute = random_block()
    x = tokens(device, 1, 11, K)
    cuts = [
        [{}],
        [{"experts": range(2)}, {"experts": range(2, 4)}],
        [{"width": range(64)}, {"width": range(64, K)}],
    ]
    for shards in cuts:
        layers = (mircuda.MoE(block, device=device, max_tokens=MAX_TOKENS, **s) for s in shards)
        assert error(sum(exact(moe(x)) for moe in layers), compute(exact(x))) < 1e-2


def test_moe_with_a_residual(device):
    block, compute = random_block()
    x, residual = tokens(device, 11, K), tokens(device, 11, K)
    moe = mircuda.MoE(block, device=device, residual=True, max_tokens=MAX_TOKENS)
    assert error(moe(x, residual), compute(exact(x)) + exact(residual)) < 1e-2


def test_head(device):
    weight, x = tokens(device, 1000, K), tokens(device, 11, K)
    ids, logits = mircuda.Head(weight, top_k=4, vocabulary_offset=7, max_tokens=MAX_TOKENS)(x)
    expected = (exact(x) @ exact(weight).T).topk(4)
    assert (ids.dtype, logits.dtype) == (torch.int32, torch.float32)
    assert torch.equal(ids.cpu().long(), expected.indices + 7)
    assert error(logits, expected.values) < 1e-5


@pytest.mark.real_gpu
def test_calls_run_on_the_current_stream(device, layer):
    x, late = tokens(device, 2, K), torch.zeros(2, K, dtype=torch.bfloat16, device=device)
    expected = layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        output = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(output, expected)


def test_bad_tensors_are_refused(device, layer):
    x = tokens(device, 2, K)
    other = "cpu" if x.is_cuda else "meta"
    adding = linear_on(device, random_matrix(K, N)[0], residual=True)
    refusals = {
        f"input: expected the device {device}, got {other}": lambda: layer(x.to(other)),
        "input: expected the dtype torch.bfloat16, got torch.float16": lambda: layer(x.half()),
        r"input: expected a last dimension of 128, got .*\[2, 64\]": lambda: layer(x[:, :64]),
        r"input: expected a last dimension of 128, got .*\[\]": lambda: layer(x[0, 0]),
        r"residual: expected the shape \(2, 192\), got .*\[2, 128\]": lambda: adding(x, x),
        "residual: expected a device pointer": lambda: adding(x),
        "residual: .* prepared without it": lambda: layer(x, layer(x)),
    }
    for message, call in refusals.items():
        with pytest.raises(mircuda.ArgumentError, match=message):
            call()


def test_bad_settings_are_refused(device):
    matrix, block = random_matrix(K, N)[0], random_block()[0]
    words = torch.zeros(K, N // 8, dtype=torch.int32)
    awq = {"bits": 4, "group_size": 64, "inputs": K, "outputs": N, "codes": words}

    def moe(**changes):
        changed = dataclasses.replace(block, **changes)
        return mircuda.MoE(changed, device=device, max_tokens=MAX_TOKENS)

    refusals = {
        "format: expected one of .*'awq'": lambda: mircuda.Matrix("gguf", **awq),
        "scales: expected": lambda: mircuda.Matrix("awq", **awq),
        "codes: expected a CPU or CUDA": lambda: mircuda.Matrix.plain(words.to("meta")),
        "matrices: expected 1 to 4": lambda: linear_on(device, words),
        "device: expected a CUDA device": lambda: linear_on("meta", matrix),
        "input_dtype: expected BF16": lambda: linear_on(device, matrix, dtype=torch.int8),
        "gated: expected 2 matrices": lambda: linear_on(device, matrix, activation="silu"),
        "activation: expected one of": lambda: linear_on(device, matrix, activation="tanh"),
        "columns: expected a non-empty run": lambda: linear_on(device, matrix, columns=range(0)),
        "rows: expected a non-empty run": lambda: matrix.rows(range(1, N + 1)),
        "max_tokens: expected at least 1": lambda: mircuda.Linear(matrix, max_tokens=0),
        "top_k: expected": lambda: moe(top_k=5),
        r"choice_bias: expected .* \[4\], got F32 \[3\]": lambda: moe(choice_bias=torch.ones(3)),
        r"weight: expected the shape \[192, 128\]": lambda: mircuda.Head(
            tokens(device, K, K), matrix
        ),
    }
    for message, call in refusals.items():
        with pytest.raises(mircuda.ArgumentError, match=message):
            call()


def test_packing_empties_the_cache_and_tries_once_more(monkeypatch):
    from emulation import fail_next_staging

    (matrix, weight), (block, compute), x = random_matrix(K, N), random_block(), tokens("cpu", 2, K)
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    fail_next_staging()
    assert error(linear_on("cpu", matrix)(x), exact(x) @ weight.T) < BF16_ERROR
    fail_next_staging()
    assert error(mircuda.MoE(block, max_tokens=MAX_TOKENS)(x), compute(exact(x))) < 1e-2
    assert len(emptied) == 2
    monkeypatch.setattr(torch.cuda, "empty_cache", fail_next_staging)
    fail_next_staging()
    with pytest.raises(mircuda.Error, match="staging"):
        linear_on("cpu", matrix)


def test_weights_are_never_dropped(device, layer):
    x = tokens(device, 2, K)
    before = layer(x)
    model = torch.nn.Sequential(layer)
    assert model.to(device, torch.bfloat16) is model
    attempts = [
        model.half,
        lambda: model.to("meta"),
        model.state_dict,
        lambda: model.load_state_dict({"0.weight": x}, strict=False),
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(model),
    ]
    for attempt in attempts:
        with pytest.raises(mircuda.UnsupportedError, match="weights"):
            attempt()
    assert torch.equal(model(x), before)


def test_backward_raises(device):
    block, matrix = random_block()[0], random_matrix(K, K)[0]
    x = tokens(device, 2, K).requires_grad_()
    outputs = [
        linear_on(device, matrix)(x),
        linear_on(device, matrix, residual=True)(x.detach(), x),
        mircuda.MoE(block, device=device, max_tokens=MAX_TOKENS)(x.detach(), None, x),
        mircuda.Head(tokens(device, 1000, K), max_tokens=MAX_TOKENS)(x)[1],
    ]
    for output in outputs:
        with pytest.raises(mircuda.UnsupportedError, match="backward"):
            output.sum().backward()


def test_memory_goes_with_the_module_and_its_results(device):
    layer = linear_on(device, random_matrix(K, N)[0])
    x = tokens(device, K, 2).T
    watched = [weakref.ref(tensor) for tensor in (layer.packed, x, layer(x))]
    gc.disable()
    try:
        del layer, x
        assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()
