"""The layers under torch.compile and other tracers, and in CUDA graphs."""

import dataclasses

import mircuda
import pytest
import torch
from quantizer import MAX_TOKENS, random_matrix
from test_layers import K, linear_on, random_block, tokens
from torch._functorch.aot_autograd import aot_module_simplified
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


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


def test_ops_pass_opcheck(device):
    model, x = Everything(device), tokens(device, 2, 3, K)
    calls = {"embedding": (), "linear": (None,), "moe": (None, x), "head": (model.head.weight,)}
    for name, more in calls.items():
        op, layer = getattr(torch.ops.mircuda, name), getattr(model, name)
        input = random_ids(device, 3) if name == "embedding" else x.clone()
        arguments = (layer.description, input, layer.packed, *more)
        torch.library.opcheck(op, arguments)
        # The other checks would run a backward pass.
        input.requires_grad_(input.is_floating_point())
        torch.library.opcheck(op, arguments, test_utils="test_autograd_registration")


def test_ops_read_only_their_arguments(device):
    first, second, x = Everything(device), Everything(device), tokens(device, 2, K)
    expected = second.head(second.moe(second.linear(x)))
    copies = {name: x.clone() for name, x in second.named_buffers()}
    for tensor in second.buffers():
        tensor.zero_()
    ops = torch.ops.mircuda
    x = ops.linear(first.linear.description, x, copies["linear.packed"], None)
    x = ops.moe(first.moe.description, x, copies["moe.packed"], None, None)
    best = ops.head(first.head.description, x, copies["head.packed"], copies["head.weight"])
    assert_same(best, expected)


def test_ops_refuse_what_is_not_their_layer(device):
    layer, x = linear_on(device, random_matrix(K, K)[0]), tokens(device, 2, K)
    with pytest.raises(mircuda.ArgumentError, match="packed: expected the shape"):
        torch.ops.mircuda.linear(layer.description, x, layer.packed[:256], None)
    with pytest.raises(mircuda.ArgumentError, match="description: expected a module's"):
        torch.ops.mircuda.linear("linear", x, layer.packed, None)


class Recorder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.seen.append(str(function))
        return function(*arguments, **keywords or {})


@pytest.mark.filterwarnings("ignore:.*(deprecated|performance drop)")
def test_tracers_see_every_call(device):
    model, ids, other = Everything(device), random_ids(device, 3), random_ids(device, 3)
    for pre_dispatch in (False, True):
        assert_same(make_fx(model, pre_dispatch=pre_dispatch)(ids)(other), model(other))
    assert_same(torch.jit.trace(lambda x: model(x), ids)(other), model(other))
    assert_same(torch.export.export(model, (ids,)).module()(other), model(other))
    assert_same(torch.func.functionalize(model)(other), model(other))
    assert_same([x[0] for x in torch.vmap(model)(other[None])], model(other))
    with Recorder() as recorder:
        recorder.seen = []
        model(ids)
    assert sum(name.startswith("mircuda.") for name in recorder.seen) == 4


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_forward_derivatives_raise(device):
    model, x = Everything(device), tokens(device, 2, K)
    for layer in (model.linear, model.moe, model.head):
        with pytest.raises(mircuda.UnsupportedError, match="forward-mode"), forward_ad.dual_level():
            layer(forward_ad.make_dual(x, x))
        with pytest.raises(mircuda.UnsupportedError, match="forward-mode"):
            torch.func.jvp(layer, (x,), (x,))


def test_full_graph_with_changing_batches(device, backend):
    model = Everything(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for count in (1, 3, 11):
        ids = random_ids(device, count)
        assert_same(compiled(ids), model(ids))


def variant(kind, device, seed=0, scales=torch.bfloat16, **options):
    """A layer whose packed size and shapes depend only on its kind."""
    torch.manual_seed(seed)
    if kind == "linear":
        gate, up = (random_matrix(2 * K, K, scale_dtype=scales)[0] for _ in range(2))
        return linear_on(device, gate, up, **{"activation": "silu"} | options)
    if kind == "head":
        return mircuda.Head(tokens(device, 1000, 2 * K), max_tokens=MAX_TOKENS, **options)
    experts = options.pop("experts", range(2))
    block = dataclasses.replace(random_block()[0], expert_scale=torch.rand(4), **options)
    return mircuda.MoE(block, device=device, experts=experts, max_tokens=MAX_TOKENS)


def variant_input(kind, device):
    return tokens(device, 8, K if kind == "moe" else 2 * K)


SETTINGS = {
    "linear": [{"scales": torch.float16}, {"activation": "gelu_tanh"}],
    "moe": [{"top_k": 1}, {"weight_scale": 2}, {"experts": range(2, 4)}],
    "head": [{"vocabulary_offset": 7}],
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_compiler_sees_all_that_a_call_depends_on(device, kind):
    """Other settings compile again. Other weights do not, but CUDA graphs watch their addresses."""
    watched = []

    def note_watched(graph, _):
        watched.append(len(torch._guards.TracingContext.get().fw_metadata.static_input_indices))
        return graph

    def backend(graph, inputs):
        return aot_module_simplified(graph, inputs, note_watched)

    run = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=backend)
    x = variant_input(kind, device)
    for options in [{}, {"seed": 1}, *SETTINGS[kind]]:
        layer = variant(kind, device, **options)
        torch.testing.assert_close(run(layer, x), layer(x), rtol=0, atol=0)
    assert watched == [2 if kind == "head" else 1] * (1 + len(SETTINGS[kind]))


@pytest.fixture
def freed(device, monkeypatch):
    """Memory for the next layer of its size. PyTorch's allocator does that too, but not always."""
    gpu, blocks = type(mircuda._gpu.open_gpu(device)), {}
    allocator = gpu.allocator

    def reusing(self, dtype):
        allocate = allocator(self, dtype)
        return lambda size: blocks.pop(size) if size in blocks else allocate(size)

    monkeypatch.setattr(gpu, "allocator", reusing)
    return blocks


@pytest.mark.parametrize("kind", SETTINGS)
def test_graph_of_a_freed_layer_is_not_replayed(device, mocked, monkeypatch, freed, kind):
    how = {"backend": "aot_eager"} if mocked else {"mode": "reduce-overhead"}
    run = torch.compile(lambda layer, x: layer(x), fullgraph=True, **how)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    x, layer = variant_input(kind, device), variant(kind, device)
    address, kept = layer.packed.data_ptr(), []
    for options in ({}, {"seed": 1}, SETTINGS[kind][0]):
        kept.append(getattr(layer, "weight", None))  # the next head's must lie elsewhere
        freed[len(layer.packed)] = layer.packed.detach()
        del layer
        layer = variant(kind, device, **options)
        assert layer.packed.data_ptr() == address
        replays.clear()
        for _ in range(3):  # warm up, record, replay
            torch.testing.assert_close(run(layer, x), layer(x), rtol=0, atol=0)
        assert replays or mocked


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
