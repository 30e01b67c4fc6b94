"""The structs of include/mircuda, field for field. A test holds them against the headers."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, TypeVar

MAX_RANK = 8
MAX_JOINED = 4

Self = TypeVar("Self", bound="Params")


class Params(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **values: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **values)

    def changed(self: Self, **values: Any) -> Self:
        copy = type(self).from_buffer_copy(self)
        for name, value in values.items():
            setattr(copy, name, value)
        return copy

    def settings(self) -> list[Any]:
        """Every value but the addresses, which differ between like layers and between processes."""
        names = (x[0] for x in self._fields_ if x[1] is not c_void_p and x[0] != "reserved")
        values = (getattr(self, name) for name in names)
        return [x.contents.settings() if hasattr(x, "contents") else x for x in values]


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


def _params(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return _fields((c_uint32, "struct_size"), *runs)


_CALL_END = ((c_void_p, "scratch"), (c_size_t, "scratch_bytes"), (c_void_p, "stream"))
_MEMORY = ((c_void_p, "memory"), (c_size_t, "memory_bytes"), (c_void_p, "stream"))


def _rows(*names: str) -> list[tuple[Any, str]]:
    return [run for name in names for run in ((c_void_p, name), (c_int64, f"{name}_stride"))]


class DeviceParams(Params):
    _fields_ = _params(
        (c_int32, "ordinal architecture"),
        (c_char_p, "cache_dir"),
        (c_bool, "cache_only no_chaining portable"),
    )


class Tensor(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "data"),
        (c_size_t, "bytes"),
        (c_char_p, "name"),
        (c_int32, "dtype rank"),
        (c_int64 * MAX_RANK, "shape"),
        (c_bool, "on_device"),
        (c_int64 * 3, "reserved"),
    )


class Matrix(Params):
    _fields_ = _params(
        (c_int32, "format bits"),
        (c_int64, "inputs outputs group_size block_rows"),
        (Tensor, "codes scales zeros offsets group_index bias"),
        (c_int64, "first_row row_count row_step"),
        (c_int32, "activations global_scale_kind"),
        (Tensor, "global_scale table nested_table nested_scales"),
        (c_int64, "nested_group_size"),
        (c_float, "nested_offset"),
        (c_int32, "quantize"),
        (c_uint32 * 40, "reserved"),
    )


class WeightsParams(Params):
    _fields_ = _params(
        (ctypes.POINTER(Matrix) * MAX_JOINED, "matrices"),
        (c_bool, "gated"),
        (c_int64, "first_input input_count"),
        *_MEMORY,
    )


class LinearParams(Params):
    _fields_ = _params(
        (c_void_p, "layout"),
        (c_int32, "input_dtype output_dtype"),
        (c_int64, "max_tokens"),
        (c_int32, "activation"),
        (c_float, "activation_limit"),
        (c_bool, "residual rms_norm"),
        (c_float, "norm_epsilon"),
        (c_bool, "unaligned_input batch_invariant"),
        (c_int32, "activations"),
        (c_bool, "norm_adds_one"),
    )


class LinearCall(Params):
    _fields_ = _params(
        (c_void_p, "weights"),
        (c_int64, "tokens"),
        *_rows("input", "output", "residual"),
        (c_void_p, "norm_weight"),
        *_CALL_END,
        (c_void_p, "prefetch"),
    )


class DequantizeParams(Params):
    _fields_ = _params((c_void_p, "layout"), (c_int32, "output_dtype"))


class DequantizeCall(Params):
    _fields_ = _params(
        (c_void_p, "weights ids"),
        (c_int32, "id_dtype"),
        (c_int64, "rows"),
        *_rows("output"),
        (c_void_p, "stream"),
    )


class Routing(Params):
    _fields_ = _params(
        (c_int32, "experts top_k scoring groups top_groups"),
        (c_float, "score_scale weight_scale"),
        (c_int32, "choice_bias_dtype expert_scale_dtype"),
        (c_bool, "renormalize groups_by_best_two"),
        (c_uint32 * 21, "reserved"),
    )


class MoeParams(Params):
    _fields_ = _params(
        (c_int32, "start"),
        (ctypes.POINTER(Routing), "routing"),
        (c_int32, "dtype bank_experts"),
        (c_int64, "max_tokens"),
        (c_void_p, "router up down shared_up shared_down"),
        (c_int32, "activation"),
        (c_float, "activation_limit"),
        (c_bool, "rms_norm router_norm"),
        (c_float, "norm_epsilon"),
        (c_bool, "weight_on_input shared_gate residual"),
        (c_int32, "activations"),
        (c_bool, "norm_adds_one batch_invariant"),
    )


class MoeCall(Params):
    _fields_ = _params(
        (c_int64, "tokens"),
        (c_void_p, "router up down shared_up shared_down"),
        (c_void_p, "choice_bias expert_scale norm_weight router_norm_weight"),
        *_rows("input", "router_input"),
        (c_void_p, "scores shared_gate_scores ids weights"),
        *_rows("output", "residual"),
        *_CALL_END,
        (c_void_p, "padding"),
    )


class Expert(ctypes.Structure):
    _fields_ = _fields((Matrix, "gate up down"), (c_int64 * 64, "reserved"))


class Block(Params):
    _fields_ = _params(
        (Routing, "routing"),
        (c_int32, "activation"),
        (c_float, "activation_limit norm_epsilon"),
        (c_bool, "weight_on_input"),
        (Matrix, "router"),
        (Tensor, "choice_bias expert_scale router_norm_weight"),
        (Expert, "shared"),
        (Matrix, "shared_gate"),
        (c_int64, "width"),
        (Tensor, "token_experts"),
    )


class MoeLayerParams(Params):
    _fields_ = _params(
        (ctypes.POINTER(MoeParams), "options"),
        (c_void_p, "norm_weight"),
        (c_int64, "first_expert expert_count first_width width_count"),
        (c_int64, "first_shared_width shared_width_count"),
        *_MEMORY,
        (c_bool, "pack_only"),
    )


class Fp8Params(Params):
    _fields_ = _params((c_int32, "dtype"), (c_int64, "inputs outputs"))


class Fp8QuantizeCall(Params):
    _fields_ = _params((c_void_p, "source codes scales stream"))


class HeadParams(Params):
    _fields_ = _params(
        (c_int32, "dtype"),
        (c_void_p, "layout"),
        (c_int64, "max_tokens"),
        (c_int32, "top_k vocabulary_offset"),
        (c_bool, "exhaustive"),
    )


class HeadWeights(ctypes.Structure):
    _fields_ = _fields((c_void_p, "quantized original error_norms"), (c_int64 * 5, "reserved"))


class HeadCall(Params):
    _anonymous_ = ("weights",)
    _fields_ = _params(
        (HeadWeights, "weights"),
        (c_int64, "tokens"),
        *_rows("input"),
        (c_void_p, "ids logits recomputed"),
        *_CALL_END,
    )


class AttentionParams(Params):
    _fields_ = _params(
        (c_int32, "dtype heads kv_heads head_size max_new_tokens"),
        (c_float, "scale"),
        (c_bool, "qk_norm norm_adds_one"),
        (c_float, "norm_epsilon"),
        (c_int32, "rotary_size"),
        (c_bool, "rotary_pairs"),
        (c_int32, "angles_dtype window"),
        (c_float, "soft_cap"),
        (c_int32, "sinks_dtype"),
        (c_bool, "follows_projection"),
    )


class AttentionCall(Params):
    _fields_ = _params(
        (c_int32, "sequences"),
        (c_int64, "tokens"),
        (c_void_p, "query key value"),
        (c_int64, "query_stride key_stride value_stride"),
        *_rows("output"),
        (c_void_p, "lengths token_starts key_cache value_cache"),
        (c_int64, "page_stride position_stride head_stride"),
        (c_int32, "pages page_size"),
        (c_void_p, "page_table"),
        (c_int32, "table_pages"),
        (c_int64, "table_stride"),
        (c_void_p, "angles"),
        (c_int64, "angle_rows"),
        (c_void_p, "angle_ids"),
        (c_int32, "angle_id_dtype"),
        (c_void_p, "query_norm_weight key_norm_weight sinks"),
        *_CALL_END,
    )


class JitCounters(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "hits disk_hits misses disk_errors entries"), (c_int64 * 11, "reserved")
    )


class Source(ctypes.Structure):
    _fields_ = _fields((c_char_p, "name text"))


class KernelParams(Params):
    _fields_ = _params(
        (c_int32, "max_registers"),
        (Source, "source"),
        (c_void_p, "headers"),
        (c_size_t, "header_count"),
        (ctypes.POINTER(c_char_p), "options"),
        (c_size_t, "option_count"),
    )


class Export(ctypes.Structure):
    _fields_ = _fields((c_char_p, "symbol args_type declaration"), (c_size_t, "args_bytes"))


class Launch(Params):
    _fields_ = _params(
        (c_uint32 * 3, "grid block"),
        (c_uint32, "cluster shared_bytes"),
        (c_void_p, "stream"),
        (c_bool, "chained"),
    )
