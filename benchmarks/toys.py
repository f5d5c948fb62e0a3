"""Any of transformers' causal language models, at toy size."""

import contextlib
import re
from typing import Any

import torch
import transformers

VOCABULARY = 160
_MOST_PARAMETERS = 40_000_000
# The first rule that matches a key of the config gives its value, where the default is a larger whole number.
_RULES = {
    r"vocab_size.*|.*_vocab_size": VOCABULARY,
    r"(max_(position|target|source|seq).*|n_positions|n_ctx|context_length|seq_length)": 96,
    r"(hidden|embedding|attention_hidden)_size|n_embd|d_(model|embed)|(word_embed_proj|emb|embed)_dim|lru_width": 64,
    r"(.*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d_(ff|inner)|dff|dim_ff)": 48,
    r"(.*head_dim|.*_lora_rank|hidden_size_per_layer_input|d_head|dim_head|kv_channels|mamba_d_head)": 16,
    r"(rotary_dim|sliding_window.*|(attention_)?window_size|attention_chunk_size|.*chunk_size|.*state_size)": 8,
    r"(mamba_d_state|index_topk|mamba_n_heads|mamba_num_heads|laurel_rank)": 8,
    r"(num_(hidden_|decoder_)?layers|n_layers?|(de|en)coder_layers|depth)": 4,
    r"(.*attention_heads|.*key_value_heads|n_heads?|.*num_heads|.*num_value_heads)": 4,
    r"(.*num_(local_|routed_)?experts|n_routed_experts|zero_expert_num)": 4,
    r"(num_experts_per_tok(en)?|top_k_experts|moe_(top)?k|num_kv_shared_layers|.*num_key_heads)": 2,
    r"(n_groups?|topk_group|mamba_n_groups|first_k_dense_replace)": 1,
}
_NEEDED = "head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts"  # some configs leave these open
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
# Each type of layer that shares keys needs one before it that makes them.
_SHARING_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
# Where sizes depend on one another, or the defaults leave out what makes the type special.
_OWN: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_experts": 4, "n_group": 1, "topk_group": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "gemma3n_text": _SHARING_KEYS,
    "gemma4_unified_text": _SHARING_KEYS,
    "gemma4_text": _SHARING_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": 32},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "phimoe": {"sliding_window": 8},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
}


def toy(kind: str) -> Any:
    """With no dropout, and with every parameter away from zero and one, where faults would hide."""
    config = transformers.AutoConfig.for_model(kind, **_shrunk(transformers.CONFIG_MAPPING[kind], kind))
    auto = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it keeps {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config).float()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)
        for module in model.modules():
            # Gemma 4 does not scale its scores. Untrained, it is then so chaotic that plain PyTorch's own attention
            # kernels end percents apart in three steps.
            if getattr(module, "scaling", None) == 1 and kind.startswith("gemma4") and hasattr(module, "q_norm"):
                module.q_norm.weight *= module.head_dim**-0.5
        if (padding := getattr(model.get_input_embeddings(), "padding_idx", None)) is not None:
            model.get_input_embeddings().weight[padding] = 0  # from_pretrained does that to some
    return model


def _shrunk(kind: Any, name: str = "", given: Any = None) -> dict[str, Any]:
    defaults = given or kind()
    changes: dict[str, Any] = {}
    for key, value in defaults.to_dict().items():
        if isinstance(inner := _attribute(defaults, key), transformers.PreTrainedConfig):
            changes[key] = _shrunk(type(inner), inner.model_type, inner)
            changes[key] |= {"model_type": inner.model_type} if inner.model_type else {}
        elif key in _SPECIAL_TOKENS:
            changes[key] = _SPECIAL_TOKENS[key]
        elif key == "is_decoder":
            changes[key] = True
        elif isinstance(value, float) and re.search("drop|jitter", key):
            changes[key] = 0.0
        elif key == "n_shared_experts" and value is None:
            changes[key] = 1
        elif type(value) is int or (value is None and re.fullmatch(_NEEDED, key)):
            size = next((size for pattern, size in _RULES.items() if re.fullmatch(pattern, key)), value)
            changes |= {key: size} if value is None or size < value else {}
    return changes | _OWN.get(name, {})


def _attribute(config: Any, key: str) -> Any:
    with contextlib.suppress(Exception):  # some refuse to give a value that differs between layers
        return getattr(config, key)
