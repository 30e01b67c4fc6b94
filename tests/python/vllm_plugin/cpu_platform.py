"""Lets vLLM's CUDA build make and run models on CPU tensors, as emulation.py lets mircuda.

The classes are vLLM's own. Only its few compiled kernels that such a model calls are replaced.
"""

import os
import sys
import tempfile
from pathlib import Path

import tomllib
import torch
from torch.fx.passes import split_module
from torch.nn import functional

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_CONFIGURE_LOGGING": "0", "VLLM_USE_AOT_COMPILE": "0"}
scratch = tempfile.TemporaryDirectory()
os.environ["VLLM_CACHE_ROOT"] = scratch.name

import vllm.platforms  # noqa: E402


class Platform(vllm.platforms.Platform):
    _enum = vllm.platforms.PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend, simple_compile_backend = "CPU", "gloo", "eager"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.flash_attn.FlashAttentionBackend"

    @classmethod
    def check_and_update_config(cls, config):
        passes = config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False  # they exist only on GPUs

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"


def append(key, value, keys, values, slots, *_):
    for new, cache in ((key, keys), (value, values)):
        used = slots[slots >= 0]
        cache[used // cache.shape[1], used % cache.shape[1]] = new[: len(slots)][slots >= 0]


def attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **more):
    window, slopes = more["window_size"][0], more["alibi_slopes"]
    for index, length in enumerate(seqused_k.tolist()):
        new = slice(*cu_seqlens_q[index : index + 2].tolist())
        back = torch.arange(length - len(q[new]), length)[:, None] - torch.arange(length)
        mask = torch.where(
            (back >= 0) & (back <= (length if window < 0 else window)), 0, -torch.inf
        )
        mask = mask if slopes is None else mask - slopes[:, None, None] * back
        seen = (x[block_table[index]].flatten(0, 1)[:length] for x in (k, v))
        heads = (x.transpose(0, 1).float() for x in (q[new], *seen))
        queries, keys, values = heads
        if (sinks := more.get("s_aux")) is not None:  # one more position, with a value of zero
            keys, values = (functional.pad(x, (0, 0, 0, 1)) for x in (keys, values))
            scores = sinks.float()[:, None, None].expand(-1, len(mask), 1)
            mask = torch.cat([mask.expand(len(sinks), -1, -1), scores], -1)
        out[new] = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)


def choose(weights, ids, _, scores, renormalize, is_padding=None):
    best = scores.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(
        best.indices if is_padding is None else best.indices.masked_fill(is_padding[:, None], -1)
    )


def normalize(out, x, weight, epsilon):
    out.copy_(functional.rms_norm(x.float(), weight.shape, weight.float(), epsilon))


def rotate(positions, query, key, head_size, angles, is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    assert angles.dtype == query.dtype and positions.shape == query.shape[:1]
    sizes = (head_size, angles.shape[1])
    rotated = RotaryEmbedding.forward_static(positions, query, key, *sizes, angles, is_neox)
    for x, result in zip((query, key), rotated, strict=True):
        x.copy_(result)


def announce_entry_points(folder):
    """As pip would, from pyproject.toml."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (folder := Path(folder, "mircuda-0.dist-info")).mkdir(exist_ok=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: mircuda\nVersion: 0\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)


def install():
    announce_entry_points(scratch.name)
    sys.path.append(scratch.name)
    vllm.platforms.current_platform = Platform()
    torch.accelerator.empty_cache = lambda: None
    split = split_module.split_module  # which has tuple_return only in a later PyTorch
    split_module.split_module = lambda *given, tuple_return=None, **more: split(*given, **more)

    from vllm import _custom_ops
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends import flash_attn

    registry._run_in_subprocess = lambda function: function()  # which would import all again
    _custom_ops.topk_softmax = choose
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = normalize, rotate
    flash_attn.reshape_and_cache_flash, flash_attn.flash_attn_varlen_func = append, attend
    flash_attn.get_flash_attn_version = lambda **_: 2
    flash_attn.flash_attn_supports_sinks = lambda: True
