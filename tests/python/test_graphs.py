"""The layers under torch.compile and in CUDA graphs."""

import mircuda
import pytest
import torch
from quantizer import MAX_TOKENS, random_matrix
from test_layers import K, linear_on, random_block, tokens


class Everything(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.linear = linear_on(device, random_matrix(K, K)[0])
        self.embedding = mircuda.Embedding.tied_to(self.linear)
        self.moe = mircuda.MoE(random_block()[0], device=device, max_tokens=MAX_TOKENS)
        self.head = mircuda.Head(tokens(device, 1000, K), top_k=2, max_tokens=MAX_TOKENS)

    def forward(self, ids):
        return self.head(self.moe(self.linear(self.embedding(ids))))


def random_ids(device, count):
    return torch.randint(K, (count,)).to(device)


def assert_same(outputs, expected):
    assert [*map(torch.equal, outputs, expected)] == [True, True]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


@pytest.fixture
def backend(mocked):
    return "aot_eager" if mocked else "inductor"


def test_ops_predict_their_results(device):
    model, x = Everything(device), tokens(device, 2, 3, K)
    calls = {
        "linear": (x, model.linear.packed, K, None),
        "embedding": (random_ids(device, 3), model.embedding.packed, K, torch.bfloat16),
        "moe": (x, model.moe.packed, None, None),
        "head": (x, model.head.packed, 2),
    }
    for name, arguments in calls.items():
        op = getattr(torch.ops.mircuda, name)
        real = op(*arguments)
        fake = op(*(x.to("meta") if torch.is_tensor(x) else x for x in arguments))
        pairs = zip(real, fake, strict=True) if name == "head" else [(real, fake)]
        assert all(
            (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype) for a, b in pairs
        )


def test_ops_refuse_what_is_not_their_layer(device):
    layer, x = linear_on(device, random_matrix(K, K)[0]), tokens(device, 2, K)
    with pytest.raises(mircuda.ArgumentError, match="packed: expected the tensor of a live"):
        torch.ops.mircuda.linear(x, layer.packed.clone(), K, None)
    with pytest.raises(mircuda.ArgumentError, match="module that runs moe"):
        torch.ops.mircuda.moe(x, layer.packed, None, None)
    with pytest.raises(mircuda.ArgumentError, match="outputs: expected 128, got 5"):
        torch.ops.mircuda.linear(x, layer.packed, 5, None)


def test_full_graph_with_changing_batches(device, backend):
    model = Everything(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for count in (1, 3, 11):
        ids = random_ids(device, count)
        assert_same(compiled(ids), model(ids))


def test_layers_of_one_shape_share_compiled_code(device, backend):
    run = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=backend)
    x = tokens(device, 2, K)
    with torch._dynamo.config.patch(recompile_limit=1):
        for layer in [linear_on(device, random_matrix(K, K)[0]) for _ in range(3)]:
            assert torch.equal(run(layer, x), layer(x))


def test_compiled_backward_raises_only_when_it_runs(device, backend):
    layer, x = linear_on(device, random_matrix(K, K)[0]), tokens(device, 2, K).requires_grad_()
    output = torch.compile(layer, fullgraph=True, backend=backend)(x)
    assert torch.equal(output, layer(x))
    with pytest.raises(mircuda.UnsupportedError, match="backward"):
        output.sum().backward()


@pytest.mark.real_gpu
def test_captured_graph_replays_on_new_input(device):
    model, ids = Everything(device), random_ids(device, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model(ids)
    for _ in range(3):
        ids.copy_(random_ids(device, 3))
        graph.replay()
        assert_same(outputs, model(ids))


@pytest.mark.real_gpu
def test_compiled_into_cuda_graphs(device):
    model = Everything(device)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(4):
        ids = random_ids(device, 3)
        assert_same(compiled(ids), model(ids))
    assert not counters["inductor"]["cudagraph_skips"]
