"""Runs the package on the mock driver, with CPU tensors as device memory.

Every call goes through the extension and the library, down to checked launches. The mock runs no
kernel, so the results are then computed here, from the structs that the library was given.
As a program it runs a script that way: emulation.py SCRIPT [ARGUMENT...]
"""

import ctypes
import runpy
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import torch
from mircuda import _attention, _checkpoint, _gpu, _library, _moe, _ops, _packing, _structs
from mircuda._generate import _cuda, _glue
from mircuda._library import ACTIVATIONS, DTYPES, decode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
library = _library._library
decode_row = ctypes.CDLL("libdecoder.so").reference_decode_row
decode_row.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
# Packed memory starts with an index into this, so that a copy of it stands for the same weights.
decoded = []
latest = {}  # by address, for when packing again has wiped the index


class BufferParams(_structs.Params):
    _fields_ = _structs._params(
        (ctypes.c_int32, "dtype"),
        (ctypes.c_int64, "count"),
        (ctypes.c_void_p, "stream from"),
        (ctypes.c_bool, "zeroed"),
    )


class MockDriver(ctypes.Structure):
    """The start of the struct in tests/mock/mock.h."""

    _fields_ = _structs._fields(
        (ctypes.c_int, "version gpus arch"),
        (ctypes.c_bool, "no_pools"),
        (ctypes.c_int, "fail_call"),
        (ctypes.c_char_p, "fail_name"),
    )


def fail_next_staging():
    """Only staging takes memory outside the pool."""
    mock = MockDriver.in_dll(ctypes.CDLL("libcuda.so.1"), "mock")
    _gpu.open_gpu("cpu").release_staging()
    mock.fail_call, mock.fail_name = 1, b"MemAlloc"


class MockGpu(_gpu.Gpu):
    def allocator(self, dtype):
        """Bytes are packed weights or scratch, which the mock driver wants to have allocated."""
        return self._allocate_bytes if dtype == torch.uint8 else super().allocator(dtype)

    def _allocate_bytes(self, shape):
        count = torch.empty(shape, device="meta").numel()
        buffer, params = ctypes.c_void_p(), BufferParams(dtype=DTYPES[torch.uint8], count=count)
        assert not library.mircuda_buffer_create(self.handle, *map(ctypes.byref, (params, buffer)))
        library.mircuda_buffer_data.restype = ctypes.c_void_p
        memory = (ctypes.c_char * count).from_address(library.mircuda_buffer_data(buffer))
        weakref.finalize(memory, library.mircuda_buffer_release, buffer).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8).view(shape)


def decode_matrix(matrix):
    rows = range(matrix.first_row, matrix.outputs, matrix.row_step or 1)[: matrix.row_count or None]
    *weight, sizes = torch.empty(len(rows) + 1, matrix.inputs, dtype=torch.float64)
    for row, into in zip(rows, weight, strict=True):
        decode_row(ctypes.addressof(matrix), row, into.data_ptr(), sizes.data_ptr())
    bias = _checkpoint._copy(matrix.bias) if matrix.bias.data else torch.zeros(matrix.outputs)
    return torch.stack(weight).float(), bias[rows].float()


def decode_source(matrices, columns=None):
    """The weights and biases, and whether they start at column 0."""
    columns = columns or range(matrices[0].inputs)
    first = columns.start == 0
    pairs = (decode_matrix(matrix._struct) for matrix in matrices)
    return [(weight[:, columns], bias * first) for weight, bias in pairs], first


def project(source, input, params=None):
    outputs = [functional.linear(input.float(), *pair) for pair in source[0]]
    gate, up = outputs[0], outputs[-1]
    match params and decode(params.activation, ACTIVATIONS):
        case "silu":
            return functional.silu(gate) * up
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        case "relu_squared":
            return up.relu().square()
        case "clamped_silu":
            limit = params.activation_limit
            return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        case "clamped_swiglu":
            limit = params.activation_limit
            gate = gate.clamp(max=limit)
            return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
    return torch.cat(outputs, -1)


def normalize(params, input, weight):
    if weight is None:
        return input
    weight = weight.float() + params.norm_adds_one
    return functional.rms_norm(input.float(), weight.shape, weight, params.norm_epsilon)


def run_linear(params, call, input, residual=None, norm_weight=None, prefetch=None):
    output = project(call.weights, normalize(params, input, norm_weight).to(input.dtype), params)
    return output + residual if residual is not None and call.weights[1] else output


def route(routing, call, scores):
    """A weight for every expert, which is 0 unless it is chosen."""
    scores = scores * (routing.score_scale or 1)
    match decode(routing.scoring, _library.SCORINGS):
        case "softmax":
            scores = ranks = scores.softmax(-1)
        case "sigmoid":
            scores = ranks = scores.sigmoid()
        case "sqrt_softplus":
            scores = ranks = functional.softplus(scores).sqrt()
    if routing.choice_bias_dtype:
        ranks = ranks + call.choice_bias.view(torch.float32)[: routing.experts]
    if routing.groups:
        groups = ranks.unflatten(-1, (routing.groups, -1))
        merit = groups.topk(1 + routing.groups_by_best_two).values.sum(-1)
        beaten = merit < merit.topk(routing.top_groups).values[..., -1:]
        ranks = groups.masked_fill(beaten[..., None], -torch.inf).flatten(-2)
    weights = scores * torch.zeros_like(scores).scatter(-1, ranks.topk(routing.top_k).indices, 1)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if routing.expert_scale_dtype:
        weights *= call.expert_scale.view(torch.float32)[: routing.experts]
    return weights * (routing.weight_scale or 1)


def run_moe(
    params,
    call,
    input,
    residual=None,
    router_input=None,
    norm_weight=None,
    scores=None,
    gate_scores=None,
    padding=None,
    ids=None,
    weights=None,
):
    routing = params.routing.contents
    raw, input = input, normalize(params, input, norm_weight).to(input.dtype)
    if params.router:
        seen = (raw if params.router_norm else input) if router_input is None else router_input
        if params.router_norm:
            weight = call.router_norm_weight.view(input.dtype)[: input.shape[-1]].float()
            seen = functional.rms_norm(seen.float(), weight.shape, weight, params.norm_epsilon)
        scores = project(call.router, seen)
        scores, gate_scores = scores[..., : routing.experts], scores[..., -1:]
    if ids is None:
        weights = route(routing, call, scores)
        weights = weights if padding is None else weights.masked_fill(padding, 0)
    else:
        weights = ((ids[..., None] == torch.arange(routing.experts)) * weights[..., None]).sum(-2)
    ups, downs = call.up, call.down
    output = 0
    for expert in ups:
        weight = weights[..., expert, None]
        before, after = (weight, weight != 0) if params.weight_on_input else (1, weight)
        output += after * project(downs[expert], project(ups[expert], input * before, params))
    if not (0 in downs and downs[0][1]):
        return output
    if params.shared_up:
        shared = project(call.shared_down, project(call.shared_up, input, params))
        output += shared * (gate_scores.sigmoid() if params.shared_gate else 1)
    return output if residual is None else output + residual


def run_head(params, call, input, weight):
    ((_, bias),), _ = call.quantized
    logits, ids = functional.linear(input.float(), weight.float(), bias).topk(params.top_k)
    return ids + params.vocabulary_offset, logits


def run_dequantize(params, call, ids):
    rows = [weight for weight, _ in call.weights[0]]
    return (torch.cat(rows) if len(rows) > 1 else rows[0])[ids]


def array(address, dtype, shape, strides=None):
    """The memory that a struct points to."""
    if not address:
        return None
    strides = strides or torch.empty(shape, device="meta").stride()
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def rotate(params, x, angles):
    size = params.rotary_size
    cos, sin = angles.float()[:, None].chunk(2, -1)
    halves = (
        torch.arange(size).view(-1, 2).T if params.rotary_pairs else torch.arange(size).chunk(2)
    )
    first, second = (x[..., half] for half in halves)
    x[..., halves[0]], x[..., halves[1]] = first * cos - second * sin, second * cos + first * sin


def run_attention(_, launcher, call):
    params, dtype, size = launcher.params, launcher.dtype, launcher.params.head_size
    if not call.tokens:
        return

    def rows(name, heads):
        strides = (getattr(call, f"{name}_stride") or heads * size, size, 1)
        return array(getattr(call, name), dtype, (call.tokens, heads, size), strides)

    shape = (call.pages, call.page_size, params.kv_heads, size)
    strides = (call.page_stride, call.position_stride, call.head_stride, 1)
    keys, values = (array(x, dtype, shape, strides) for x in (call.key_cache, call.value_cache))
    table = array(call.page_table, torch.int32, (call.sequences, call.table_pages))
    table = torch.arange(call.sequences)[:, None] if table is None else table
    starts = array(call.token_starts, torch.int32, (call.sequences + 1,))
    if starts is None:
        starts = torch.arange(call.sequences + 1) * call.tokens // call.sequences
    angles = array(call.angles, launcher.angles_dtype, (call.angle_rows, params.rotary_size))
    angle_ids = array(call.angle_ids, decode(call.angle_id_dtype, DTYPES), (call.tokens,))
    sinks = array(call.sinks, launcher.sinks_dtype, (params.heads, 1, 1))
    query, key = (
        normalize(params, rows(name, heads).float(), array(weight, dtype, (size,)))
        for name, heads, weight in (
            ("query", params.heads, call.query_norm_weight),
            ("key", params.kv_heads, call.key_norm_weight),
        )
    )
    output = rows("output", params.heads).zero_()
    for index, length in enumerate(array(call.lengths, torch.int32, (call.sequences,)).tolist()):
        new = slice(*starts[index : index + 2].tolist())
        count = new.stop - new.start
        if not 0 < count <= length <= table.shape[1] * call.page_size:
            continue
        seen = torch.arange(max(length - count + 1 - (params.window or length), 0), length)
        for x in (query, key) if params.rotary_size else ():
            rotate(params, x[new], angles[seen[-count:] if angle_ids is None else angle_ids[new]])
        pages, slots = table[index, seen // call.page_size], seen % call.page_size
        keys[pages[-count:], slots[-count:]] = key[new].to(dtype)
        values[pages[-count:], slots[-count:]] = rows("value", params.kv_heads)[new]
        k, v = (
            x[pages, slots].float().repeat_interleave(params.heads // params.kv_heads, 1)
            for x in (keys, values)
        )
        scores = torch.einsum("thd,phd->htp", query[new], k) * (params.scale or size**-0.5)
        if params.soft_cap:
            scores = params.soft_cap * (scores / params.soft_cap).tanh()
        back = seen[-count:, None] - seen
        scores[:, (back < 0) | (back >= (params.window or length))] = -torch.inf
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float())
        output[new] = torch.einsum("htp,phd->thd", (scores - total).exp(), v)


def run_rms_norm(dtype, rows, args):
    shape = (rows, 8 * args.vectors)
    x, residual, output = (array(x, dtype, shape) for x in (args.input, args.residual, args.output))
    params = SimpleNamespace(norm_epsilon=args.epsilon, norm_adds_one=args.weight_offset)
    result = normalize(params, x, array(args.weight, dtype, shape[1:]))
    output.copy_(result if residual is None else result + residual)


def run_take_prompt(dtype, tokens, args):
    batch, heads = tokens // args.length, (args.heads, args.kv_heads, args.kv_heads)
    query, key, value = array(args.qkv, dtype, (batch, args.length, sum(heads), args.size)).split(
        heads, 2
    )
    params = SimpleNamespace(norm_epsilon=args.epsilon, norm_adds_one=args.weight_offset)
    params.rotary_size, params.rotary_pairs = args.size, False
    for x, weight in ((query, args.query_weight), (key, args.key_weight)):
        result = normalize(params, x.float(), array(weight, dtype, (args.size,)))
        rotate(params, result, array(args.angles, torch.float32, (args.length, args.size)))
        x.copy_(result)
    for x, cache in ((key, args.keys), (value, args.values)):
        cache = array(cache, dtype, (batch, args.kv_heads, args.slots, args.size))
        cache[:, :, : args.length] = x.transpose(1, 2)


def run_top_k(dtype, rows, args):
    dtype = torch.float32 if args.is_f32 else dtype
    found = array(args.input, dtype, (rows, args.columns)).sort(descending=True, stable=True)
    array(args.values, dtype, (rows, args.k)).copy_(found.values[:, : args.k])
    array(args.indices, torch.int64, (rows, args.k)).copy_(found.indices[:, : args.k])


def run_take_routing(dtype, _, args):
    dtype, shape = torch.float32 if args.is_f32 else dtype, (args.count,)
    array(args.ids, torch.int32, shape).copy_(array(args.indices, torch.int64, shape))
    array(args.weights, torch.float32, shape).copy_(array(args.values, dtype, shape))


def run_glue(_, glue, blocks, threads, args):
    run = partial(globals()[f"run_{args.names[0].decode()}"], glue.dtype, blocks, args)
    if isinstance(tape := _get_current_dispatch_mode(), Tape):
        tape.steps.append(run)
    else:
        run()


class Tape(TorchDispatchMode):
    """A CUDA graph: it repeats the ops on the same memory, without the Python around them."""

    def __init__(self):
        super().__init__()
        self.steps, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        assert torch.Tag.data_dependent_output not in op.tags, f"{op} cannot be captured"
        if torch.Tag.inplace_view in op.tags:
            return op(*arguments, **keywords)
        given = (
            dict(zip((x.name for x in op._schema.arguments), arguments, strict=False)) | keywords
        )
        for x in op._schema.arguments:
            if x.alias_info and x.alias_info.is_write:
                self.overwritten += [(y, y.clone()) for y in tree_leaves(given[x.name])]
        results = op(*arguments, **keywords)

        def step():
            again = op(*arguments, **keywords)
            for old, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(step)
        return results

    def replay(self):
        for step in self.steps:
            step()


class Recorder:
    def __init__(self, device, stream):
        pass

    def record(self, work):
        with Tape() as tape:
            work()
        while tape.overwritten:  # a capture runs nothing
            torch.Tensor.copy_(*tape.overwritten.pop())
        return tape.replay


def after(owner, name, action):
    """Lets `action` see the result and the arguments of a method, and replace the result."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: action(method(*arguments), *arguments))


def note(part, weights):
    part.memory[:8].view(torch.int64).fill_(len(decoded))
    decoded.append(weights)
    latest[part.memory.data_ptr()] = weights
    return part


def note_weights(part, layout, *_):
    return note(part, decode_source(layout.matrices, layout.columns))


def halves(expert, width):
    up = [x.rows(width) for x in expert[:2] if x]
    return decode_source(up), decode_source([expert.down], width)


def note_expert(_, packed, index, expert):
    for name, half in zip(("up", "down"), halves(expert, packed.width), strict=True):
        part = packed.parts[name]
        note(part, latest[part.memory.data_ptr()] | {index: half})


def note_block(result, shard, *_):
    block, parts = shard.block, result[1]
    routed = {index: halves(block.experts[index], shard.width) for index in shard.experts}
    if "router" in parts:
        note(parts["router"], decode_source([x for x in (block.router, block.shared_gate) if x]))
    for half, name in enumerate(("up", "down")):
        note(parts[name], {index: pair[half] for index, pair in routed.items()})
        if block.shared:
            note(parts[f"shared_{name}"], halves(block.shared, None)[half])
    return result


def add_results(description, gpu, prepared, params, _, packed, parts, *__):
    operation = _ops._operations[description]
    launch, compute = operation.run, globals()[f"run_{prepared.kind}"]
    if hasattr(launch, "__wrapped__"):
        return description
    pieces = {
        name: (memory.data_ptr() - packed.data_ptr(), len(memory), bool(handle))
        for name, (memory, handle) in parts.items()
    }

    def find(packed, start, size, is_weights):
        piece = packed[start : start + size]
        return decoded[piece[:8].view(torch.int64).item()] if is_weights else piece

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def run(input, packed, *more, **out):
        on_mock = gpu.allocator(torch.uint8)(packed.shape) if packed.data_ptr() % 256 else packed
        outputs = launch(input, on_mock, *more, **out)
        call = SimpleNamespace(**{name: find(packed, *piece) for name, piece in pieces.items()})
        results = compute(params, call, input, *more)
        if isinstance(outputs, tuple):
            return tuple(map(torch.Tensor.copy_, outputs, results))
        return outputs.copy_(results)

    _ops._operations[description] = operation._replace(run=run)
    return description


def install():
    refusing = _gpu.open_gpu

    def open_gpu(device):
        if str(device) not in ("cpu", "cuda"):
            return refusing(device)
        return MockGpu(CPU, _gpu._open_handle(0), lambda: 0)

    _gpu.open_gpu = open_gpu
    after(_packing.Layout, "pack", note_weights)
    after(_packing.Layout, "repack", lambda _, layout, gpu, part: note_weights(part, layout))
    after(_moe._Shard, "pack", note_block)
    after(_moe._Packed, "repack_expert", note_expert)
    after(_attention._Launcher, "launch", run_attention)
    after(_ops, "register", add_results)
    after(_glue.Kernels, "launch", run_glue)
    _cuda.Recorder = Recorder
    _cuda.Reader = lambda device: SimpleNamespace(mark=lambda: None, read=torch.clone)
    _cuda.is_capturing = lambda: False
    _cuda.total_bytes = _cuda.free_bytes = lambda device: 1 << 36
    # PyTorch must not take the mock for a GPU of its own.
    torch.cuda.is_available = lambda: False
    torch.cuda.device_count = lambda: 0
    torch.cuda.set_device = lambda ordinal: None


if __name__ == "__main__":
    install()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
