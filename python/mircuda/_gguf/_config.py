"""What config.json would hold. Where the keys leave something unsaid, it is as in llama.cpp."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .._checkpoint import Checkpoint
from .._library import UnsupportedError
from ._keys import REQUIRED, Keys
from ._rope import read_rope

Config: TypeAlias = dict[str, Any]

_MOST_LAYERS = 4096
_GEMMA3_27B_LAYERS = 62
# A file names one or two of the tokens that end a turn. They lie near an end of the vocabulary.
_END_TOKENS = """<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <eos>
    <|return|> <|call|>"""
_NEAR_AN_END = 2048


def _has(keys: Keys, tensor: str) -> bool:
    return tensor in keys.checkpoint.tensors


def _kind(model_type: str, prefix: str) -> Config:
    return {"model_type": model_type, "architectures": [f"{prefix}ForCausalLM"]}


def _experts(keys: Keys, count: str) -> Config:
    """The routing is the family's own."""
    for key in ("expert_weights_scale", "expert_group_count", "expert_group_used_count"):
        keys.expect(key, 1, 0)
    return {
        count: keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _windows(keys: Keys, config: Config, period: int) -> Config:
    """The last layer of each period sees everything."""
    layers, window = config["num_hidden_layers"], keys.get("attention.sliding_window", int, 0)
    slides = keys.any("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = keys.count("attention.sliding_window_pattern", period)
        slides = [(layer + 1) % period for layer in range(layers)]
    kinds = ["sliding_attention" if window and x else "full_attention" for x in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _llama(keys: Keys, config: Config) -> Config:
    """Mistral too, whose window the file does not have."""
    if keys.get("expert_count", int, 0):
        keys.expect("expert_gating_func", 1)
        return _kind("mixtral", "Mixtral") | _experts(keys, "num_local_experts")
    keys.expect("expert_used_count", 0)
    return _kind("llama", "Llama") | {"mlp_bias": _has(keys, "blk.0.ffn_up.bias")}


def _granite(keys: Keys, config: Config) -> Config:
    keys.expect("expert_count", 0)
    keys.expect("rope.scaling.finetuned", True)  # here it turns the rope on
    return (
        _llama(keys, config)
        | _kind("granite", "Granite")
        | {
            "logits_scaling": keys.get("logit_scale", float),
            "residual_multiplier": keys.get("residual_scale", float, 1.0),
            "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
            "attention_multiplier": keys.get("attention.scale", float, config["head_dim"] ** -0.5),
        }
    )


def _qwen_experts(keys: Keys, renormalize: bool) -> Config:
    keys.expect("expert_gating_func", 1)
    keys.expect("expert_weights_norm", renormalize)
    up = "blk.0.ffn_up_exps.weight"  # older files have no key for its width
    width = keys.checkpoint.tensor(up, meta=True).shape[-2] if _has(keys, up) else REQUIRED
    return _experts(keys, "num_experts") | {
        "norm_topk_prob": renormalize,
        "moe_intermediate_size": keys.count("expert_feed_forward_length", width),
    }


def _qwen2_moe(keys: Keys, config: Config) -> Config:
    width = keys.count("expert_shared_feed_forward_length", config["intermediate_size"])
    more = {"shared_expert_intermediate_size": width, "qkv_bias": config["attention_bias"]}
    return _kind("qwen2_moe", "Qwen2Moe") | _qwen_experts(keys, renormalize=False) | more


def _qwen3_moe(keys: Keys, config: Config) -> Config:
    keys.expect("expert_shared_feed_forward_length", 0)
    return _kind("qwen3_moe", "Qwen3Moe") | _qwen_experts(keys, renormalize=True)


def _gemma3(keys: Keys, config: Config) -> Config:
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return (
        _kind("gemma3_text", "Gemma3")
        | _windows(keys, config, 6)
        | {
            "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
            if is_27b
            else config["head_dim"],
            "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
            "rope_parameters": {
                "full_attention": config["rope_parameters"],
                "sliding_attention": local,
            },
        }
    )


def _gpt_oss(keys: Keys, config: Config) -> Config:
    rope = config["rope_parameters"]
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # as released; older files do not say
    width = keys.count("expert_feed_forward_length", config["intermediate_size"])
    experts = _experts(keys, "num_local_experts") | {"intermediate_size": width}
    return _kind("gpt_oss", "GptOss") | experts | _windows(keys, config, 2)


_ARCHITECTURES: dict[str, Callable[[Keys, Config], Config]] = {
    "llama": _llama,
    "mistral3": _llama,
    "granite": _granite,
    "qwen2": lambda *_: _kind("qwen2", "Qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda *_: _kind("qwen3", "Qwen3"),
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
}


def _special_tokens(checkpoint: Checkpoint, vocabulary: int) -> Config:
    def token_id(name: str) -> int | None:
        found = checkpoint.setting(f"tokenizer.ggml.{name}_token_id")
        return found if isinstance(found, int) and 0 <= found < vocabulary else None

    near = {*range(vocabulary)[:_NEAR_AN_END], *range(vocabulary)[-_NEAR_AN_END:]}
    texts = _END_TOKENS.split()
    ends = [x for x in map(token_id, ("eos", "eot", "eom")) if x is not None]
    ends += [x for x in sorted(near) if checkpoint.setting(f"tokenizer.ggml.tokens.{x}") in texts]
    return {
        "bos_token_id": token_id("bos"),
        "eos_token_id": [*dict.fromkeys(ends)] or None,
        "pad_token_id": token_id("padding"),
    }


def _common(keys: Keys) -> Config:
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", hidden // heads)
    positions = keys.count("context_length", most=1 << 30)
    vocabulary = len(keys.checkpoint.tensor("token_embd.weight", meta=True))
    keys.any("vocab_size")  # the tokenizer's, which may differ from the rows
    keys.expect("tensor_data_layout", "Meta AI original pth")
    keys.expect("attention.value_length", head_size)
    keys.expect("attention.causal", True)
    return _special_tokens(keys.checkpoint, vocabulary) | {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count", most=_MOST_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "attention_bias": _has(keys, "blk.0.attn_q.bias"),
        "max_position_embeddings": positions,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": read_rope(keys, head_size, positions, 1e4),
        "tie_word_embeddings": not _has(keys, "output.weight"),
    }


def read_config(checkpoint: Checkpoint) -> Config:
    keys = Keys(checkpoint)
    if keys.architecture not in _ARCHITECTURES:
        raise UnsupportedError(
            f"general.architecture: expected one of {[*_ARCHITECTURES]} for a whole model, got "
            f"{keys.architecture!r}"
        )
    config = _common(keys)
    config |= _ARCHITECTURES[keys.architecture](keys, config)
    keys.refuse_others()
    return config
