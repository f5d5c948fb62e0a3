"""Toy models that read images, to match the processors of `processors.py`."""

import torch
import transformers

from framework.model.batch import MicroBatch
from tests.support.processors import own_inputs, save_processor, toy_tokenizer

_TEXT = {"vocab_size": 304, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "pad_token_id": 256}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 256, "eos_token_id": 256}
_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
_VIT |= {"image_size": 16, "patch_size": 4}
_QWEN_VIT = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VIT |= {"patch_size": 4}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}


def _settings(family):
    token = toy_tokenizer(family).convert_tokens_to_ids
    if family.startswith("qwen"):
        marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        ids = {f"{key}_token_id": token(f"<|{mark}|>") for key, mark in marks.items()}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        if family == "qwen2_5_vl":
            return {"rope_parameters": rope}, _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]}, ids
        text = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 16}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
        text |= {"linear_value_head_dim": 8, "rope_parameters": rope | {"partial_rotary_factor": 1.0}}
        return text, _QWEN_VIT | {"num_position_embeddings": 16}, ids
    if family == "gemma3":
        ids = {"image_token_index": token("<image_soft_token>"), "mm_tokens_per_image": 4}
        return _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 16}, _VIT | {"vision_use_head": False}, ids
    if family == "gemma4":
        text = _WINDOWS | {"head_dim": 16, "global_head_dim": 16, "use_bidirectional_attention": "vision"}
        vision = {key: value for key, value in _VIT.items() if key != "image_size"} | {"num_key_value_heads": 2}
        vision |= {"head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 64}
        ids = {f"{key}_token_id": token(f"<|{key}|>") for key in ("image", "video", "audio")}
        return text | {"hidden_size_per_layer_input": 0}, vision | {"use_clipped_linears": True}, ids
    if family == "llava":
        return (
            {"model_type": "llama"},
            _VIT | {"model_type": "clip_vision_model"},
            {"image_token_index": token("<image>")},
        )
    if family == "idefics3":
        return {"model_type": "llama"}, _VIT, {"image_token_id": token("<image>"), "scale_factor": 2}
    vision = {key: value for key, value in _VIT.items() if key != "num_attention_heads"} | {"attention_heads": 2}
    vision |= {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 32}
    return {"cross_attention_layers": [1]}, vision, {"image_token_index": token("<|image|>")}


def family_of(name):
    """The family whose processor a toy model takes. Two more of them pass tensors between their blocks."""
    return {"gemma4_small": "gemma4", "qwen3_vl": "qwen3_5"}.get(name, name)


def vision_config(name, **text_changes):
    text, vision, others = _settings(family := family_of(name))
    if name == "gemma4_small":
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 304, "num_kv_shared_layers": 1}
    if name == "qwen3_vl":
        family, vision = name, vision | {"deepstack_visual_indexes": [0, 1]}
        text = {key: text[key] for key in ("head_dim", "rope_parameters")}
    text = _TEXT | text | text_changes
    return transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **others)


def vision_model(family, **text_changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(vision_config(family, **text_changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():  # gates and projectors that start at zero would hide the images
            weight += torch.randn_like(weight) * (0.1 if weight.numel() > 1 else 1)
            if family.startswith("gemma4") and "q_norm" in name:
                weight /= len(weight) ** 0.5  # as training leaves it. Its attention has no other scale
    return model


def save_vision_model(family, folder, **text_changes):
    vision_model(family, **text_changes).save_pretrained(folder)
    return save_processor(family_of(family), folder)


def micro_batch(processor, path, numbers):
    """The processor's own batch of those rows. The targets are each row's last ten tokens."""
    inputs = dict(own_inputs(processor, path, numbers))
    ids, real = inputs.pop("input_ids"), inputs.pop("attention_mask").bool()
    is_target = real & (torch.arange(ids.shape[1]) >= real.sum(1, keepdim=True) - 10)
    images = inputs if "pixel_values" in inputs else None
    return MicroBatch(ids, ids.masked_fill(~is_target, -100), real, image_inputs=images)
