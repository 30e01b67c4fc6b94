"""Runs the package on the mock driver, with CPU tensors as device memory.

Every call goes through the extension and the library, down to checked launches. The mock runs no
kernel, so the results are then computed here, from the structs that the library was given.
As a program it runs a script that way: emulation.py SCRIPT [ARGUMENT...]
"""

import ctypes
import runpy
import sys
import weakref

import torch
from mircuda import _checkpoint, _gpu, _library, _ops, _packing, _structs
from mircuda._library import ACTIVATIONS, DTYPES, FORMATS, decode
from quantizer import dequantize, unpack
from torch.nn import functional

CPU = torch.device("cpu")
library = _library._library
packed = {}  # by handle: a list of (weight, bias) and whether it starts at column 0; or a bank


class BufferParams(_structs.Params):
    _fields_ = _structs._params(
        (ctypes.c_int32, "dtype"),
        (ctypes.c_int64, "count"),
        (ctypes.c_void_p, "stream from"),
        (ctypes.c_bool, "zeroed"),
    )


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


def read(address, count, dtype):
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).float()


def decode_matrix(matrix):
    codes, scales, zeros, offsets, bias = (
        _checkpoint._copy(x) if x.data else None
        for x in (matrix.codes, matrix.scales, matrix.zeros, matrix.offsets, matrix.bias)
    )
    name = decode(matrix.format, FORMATS)
    if name == "compressed-tensors":
        offsets = -scales.float() * (8 if zeros is None else unpack(zeros.T.contiguous()).T)
    if offsets is not None:
        codes = dequantize(codes, scales, offsets, matrix.bits)
    weight = (codes.T if name == "plain_transposed" else codes).float()
    bias = torch.zeros(len(weight)) if bias is None else bias.float()
    rows = torch.arange(matrix.first_row, len(weight), matrix.row_step or 1)
    rows = rows[: matrix.row_count or None]
    return weight[rows], bias[rows]


def decode_source(source):
    params = source.params()._obj
    columns = slice(params.first_input, params.first_input + params.input_count)
    first = params.first_input == 0
    matrices = (decode_matrix(pointer.contents) for pointer in params.matrices if pointer)
    return [(weight[:, columns], bias * first) for weight, bias in matrices], first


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
    source = packed[call.weights]
    output = project(source, input, params)
    return output + residual if residual is not None and source[1] else output


def route(routing, call, scores):
    """A weight for every expert, which is 0 unless it is chosen."""
    scores = scores * (routing.score_scale or 1)
    scores = ranks = scores.sigmoid() if routing.scoring else scores.softmax(-1)
    if call.choice_bias:
        ranks = ranks + read(call.choice_bias, routing.experts, torch.float32)
    if routing.groups:
        groups = ranks.unflatten(-1, (routing.groups, -1))
        merit = groups.topk(1 + routing.groups_by_best_two).values.sum(-1)
        beaten = merit < merit.topk(routing.top_groups).values[..., -1:]
        ranks = groups.masked_fill(beaten[..., None], -torch.inf).flatten(-2)
    weights = scores * torch.zeros_like(scores).scatter(-1, ranks.topk(routing.top_k).indices, 1)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if call.expert_scale:
        weights *= read(call.expert_scale, routing.experts, torch.float32)
    return weights * (routing.weight_scale or 1)


def run_moe(params, call, input, residual, router_input):
    routing = params.routing.contents
    seen = (input if router_input is None else router_input).float()
    if params.router_norm:
        weight = read(call.router_norm_weight, seen.shape[-1], input.dtype)
        seen = functional.rms_norm(seen, weight.shape, weight, params.norm_epsilon)
    scores = project(packed[call.router], seen)
    weights = route(routing, call, scores[..., : routing.experts])
    ups, downs = packed[call.up], packed[call.down]
    output = 0
    for expert in ups:
        weight = weights[..., expert, None]
        before, after = (weight, weight != 0) if params.weight_on_input else (1, weight)
        output += after * project(downs[expert], project(ups[expert], input * before, params))
    if not (0 in downs and downs[0][1]):
        return output
    if call.shared_up:
        shared = project(packed[call.shared_down], project(packed[call.shared_up], input, params))
        output += shared * (scores[..., -1:].sigmoid() if params.shared_gate else 1)
    return output if residual is None else output + residual


def run_head(params, call, input):
    ((first_pass, bias),), _ = packed[call.weights.quantized]
    original = read(call.weights.original, first_pass.numel(), input.dtype).view_as(first_pass)
    logits, ids = functional.linear(input.float(), original, bias).topk(params.top_k)
    return ids + params.vocabulary_offset, logits


def run_dequantize(params, call, ids):
    return packed[call.weights][0][0][0][ids]


def after(owner, name, action):
    """Lets `action` see the result and the arguments of a method, and replace the result."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: action(method(*arguments), *arguments))


def note_arguments(_, handle, kind, *arguments):
    handle.arguments = arguments


def note_weights(handle, layout, *_):
    packed[handle.address] = decode_source(layout.sources[0])
    return handle


def note_bank(handle, layout, *_):
    first = handle.arguments[1]._obj.first_expert
    packed[handle.address] = dict(enumerate(map(decode_source, layout.sources), first))
    return handle


def add_results(launch, owner, prepared, call, *_):
    compute, params = globals()[f"run_{prepared.kind}"], prepared.arguments[1]._obj

    @torch.no_grad()
    def run(*inputs):
        outputs, results = launch(*inputs), compute(params, call, *inputs)
        if isinstance(outputs, tuple):
            return tuple(map(torch.Tensor.copy_, outputs, results))
        return outputs.copy_(results)

    owner.runs[prepared.kind] = run
    return run


def install():
    refusing = _gpu.open_gpu

    def open_gpu(device):
        if str(device) not in ("cpu", "cuda"):
            return refusing(device)
        return MockGpu(CPU, _gpu._open_handle(0), lambda: 0)

    _gpu.open_gpu = open_gpu
    after(_library.Handle, "__init__", note_arguments)
    after(_packing.Layout, "pack", note_weights)
    after(_packing.Layout, "pack_bank", note_bank)
    after(_ops.Packed, "bind", add_results)
    # PyTorch must not take the mock for a GPU of its own.
    torch.cuda.is_available = lambda: False
    torch.cuda.device_count = lambda: 0
    torch.cuda.set_device = lambda ordinal: None


if __name__ == "__main__":
    install()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
