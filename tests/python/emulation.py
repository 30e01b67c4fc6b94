"""Runs the package on the mock driver, with CPU tensors as device memory.

Every call goes through the extension and the library, down to checked launches. The mock runs no
kernel, so the results are then computed here, from the structs that the library was given.
As a program it runs a script that way: emulation.py SCRIPT [ARGUMENT...]
"""

import ctypes
import runpy
import sys
import weakref
from types import SimpleNamespace

import torch
from mircuda import _checkpoint, _gpu, _library, _moe, _ops, _packing, _structs
from mircuda._library import ACTIVATIONS, DTYPES, decode
from torch.nn import functional

CPU = torch.device("cpu")
library = _library._library
decode_row = ctypes.CDLL("libdecoder.so").reference_decode_row
decode_row.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
# Packed memory starts with an index into this, so that a copy of it stands for the same weights.
decoded = []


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
        case "clamped_swiglu":
            limit = params.activation_limit
            gate = gate.clamp(max=limit)
            return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
    return torch.cat(outputs, -1)


def run_linear(params, call, input, residual):
    output = project(call.weights, input, params)
    return output + residual if residual is not None and call.weights[1] else output


def route(routing, call, scores):
    """A weight for every expert, which is 0 unless it is chosen."""
    scores = scores * (routing.score_scale or 1)
    scores = ranks = scores.sigmoid() if routing.scoring else scores.softmax(-1)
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


def run_moe(params, call, input, residual, router_input):
    routing = params.routing.contents
    seen = (input if router_input is None else router_input).float()
    if params.router_norm:
        weight = call.router_norm_weight.view(input.dtype)[: input.shape[-1]].float()
        seen = functional.rms_norm(seen, weight.shape, weight, params.norm_epsilon)
    scores = project(call.router, seen)
    weights = route(routing, call, scores[..., : routing.experts])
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
        output += shared * (scores[..., -1:].sigmoid() if params.shared_gate else 1)
    return output if residual is None else output + residual


def run_head(params, call, input, weight):
    ((_, bias),), _ = call.quantized
    logits, ids = functional.linear(input.float(), weight.float(), bias).topk(params.top_k)
    return ids + params.vocabulary_offset, logits


def run_dequantize(params, call, ids):
    return call.weights[0][0][0][ids]


def after(owner, name, action):
    """Lets `action` see the result and the arguments of a method, and replace the result."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: action(method(*arguments), *arguments))


def note(part, weights):
    part.memory[:8].view(torch.int64).fill_(len(decoded))
    decoded.append(weights)
    return part


def note_weights(part, layout, *_):
    return note(part, decode_source(layout.matrices, layout.columns))


def note_block(result, shard, *_):
    def halves(expert, width):
        up = [x.rows(width) for x in expert[:2] if x]
        return decode_source(up), decode_source([expert.down], width)

    block, parts = shard.block, result[1]
    routed = {index: halves(block.experts[index], shard.width) for index in shard.experts}
    note(parts["router"], decode_source([x for x in (block.router, block.shared_gate) if x]))
    for half, name in enumerate(("up", "down")):
        note(parts[name], {index: pair[half] for index, pair in routed.items()})
        if block.shared:
            note(parts[f"shared_{name}"], halves(block.shared, None)[half])
    return result


def add_results(operation, gpu, prepared, params, _, packed, parts, *__):
    launch, compute = operation.run, globals()[f"run_{prepared.kind}"]
    if hasattr(launch, "__wrapped__"):
        return operation
    pieces = {
        name: (memory.data_ptr() - packed.data_ptr(), len(memory), bool(handle))
        for name, (memory, handle) in parts.items()
    }

    def find(packed, start, size, is_weights):
        piece = packed[start : start + size]
        return decoded[piece[:8].view(torch.int64).item()] if is_weights else piece

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def run(input, packed, *more):
        on_mock = gpu.allocator(torch.uint8)(packed.shape) if packed.data_ptr() % 256 else packed
        outputs = launch(input, on_mock, *more)
        call = SimpleNamespace(**{name: find(packed, *piece) for name, piece in pieces.items()})
        results = compute(params, call, input, *more)
        if isinstance(outputs, tuple):
            return tuple(map(torch.Tensor.copy_, outputs, results))
        return outputs.copy_(results)

    _ops._operations[operation.description] = operation._replace(run=run)
    return _ops._operations[operation.description]


def install():
    refusing = _gpu.open_gpu

    def open_gpu(device):
        if str(device) not in ("cpu", "cuda"):
            return refusing(device)
        return MockGpu(CPU, _gpu._open_handle(0), lambda: 0)

    _gpu.open_gpu = open_gpu
    after(_packing.Layout, "pack", note_weights)
    after(_moe._Shard, "pack", note_block)
    after(_ops, "register", add_results)
    # PyTorch must not take the mock for a GPU of its own.
    torch.cuda.is_available = lambda: False
    torch.cuda.device_count = lambda: 0
    torch.cuda.set_device = lambda ordinal: None


if __name__ == "__main__":
    install()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
