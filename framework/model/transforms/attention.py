"""Attention over packed rows, as one of transformers' attention functions. On a GPU it builds no mask."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from framework.errors import warn_once
from framework.ops.torch_private import flash_attention, mark_dynamic

NAME, ON_TRIAL = "headrace_packed", "headrace_packed_on_trial"
_WIDEST_HEAD = 256  # that the flash kernel takes


class Unsupported(Exception):
    """The model asks for something that the kernel cannot do."""


def is_variable_length(model: Any) -> bool:
    """Whether the model is set to use this module's attention."""
    return model.config.get_text_config()._attn_implementation in (NAME, ON_TRIAL)


def arguments(position_ids: Tensor, longest: int, device: torch.device) -> dict[str, Any]:
    """Returns the keyword arguments for the model's `forward` that tell attention where documents start.

    They have the names that transformers passes down to attention functions.
    """
    starts = (position_ids.flatten() == 0).nonzero().flatten()
    bounds = nn.functional.pad(starts, (0, 1), value=position_ids.numel()).to(device, torch.int32)
    mark_dynamic(bounds, 0)
    return {"cu_seq_lens_q": bounds, "max_length_q": longest}


def warn_if_masked(dtype: torch.dtype, device: torch.device) -> None:
    """Warns if this GPU or dtype has no flash kernel, so that attention falls back on a mask."""
    if device.type == "cuda" and not _has_kernel(dtype, device):
        warn_once("Variable-length attention needs bf16 and an Ampere GPU or later, so a slower mask is used.")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attends causally within each document.

    Takes rows x heads x tokens x features, and gives rows x tokens x heads x features.
    """
    rows, _, length, width = query.shape
    for name, other in {"attention_mask": attention_mask, **others}.items():
        if isinstance(other, Tensor | float):
            raise Unsupported(f"its attention takes {name}")
    if cu_seq_lens_q is None or key.shape[2] != length:
        raise Unsupported("its attention is not told where documents start")
    if width % 8 or not value.shape[-1] <= width <= _WIDEST_HEAD:
        raise Unsupported(f"its attention heads are {width} wide")
    if not _has_kernel(query.dtype, query.device):
        mask = _mask(cu_seq_lens_q, rows, length, sliding_window or length)
        output = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None
    wide = value if value.shape[-1] == width else nn.functional.pad(value, (0, width - value.shape[-1]))
    flat = [part.transpose(1, 2).flatten(0, 1).contiguous() for part in (query, key, wide)]
    window = {"window_size_left": sliding_window - 1, "window_size_right": 0} if sliding_window else {}
    # torch.nn.attention.varlen wraps this op, but without dropout, and in a form that torch.func cannot differentiate.
    output = flash_attention(
        *flat, cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q, dropout, True, False, scale=scaling, **window
    )[0]
    return output.unflatten(0, (rows, length))[..., : value.shape[-1]], None


def _has_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8


def _mask(bounds: Tensor, rows: int, length: int, window: int) -> Tensor:
    tokens = torch.arange(rows * length, device=bounds.device).view(rows, 1, length)
    documents = (tokens[..., None] >= bounds).sum(-1)
    behind = tokens[..., :, None] - tokens[..., None, :]
    return (documents[..., :, None] == documents[..., None, :]) & (behind >= 0) & (behind < window)


def _window_as_mask(local_size: int | None = None, **others: Any) -> int | None:
    return local_size


def _attend_on_trial(module: nn.Module, *inputs: Any, attention_mask: Any = None, **options: Any) -> Any:
    """Attends as `_attend` does, but refuses a model whose sliding window is only in its mask.

    No short trial would show that such a window is lost. Here the "mask" is the window's size, from `_window_as_mask`.
    """
    if (inputs[3] if len(inputs) > 3 else attention_mask) != options.get("sliding_window"):
        raise Unsupported("its window is only in its mask")
    return _attend(module, inputs[0], inputs[1], inputs[2], None, *inputs[4:], **options)


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionInterface.register(ON_TRIAL, _attend_on_trial)
transformers.AttentionMaskInterface.register(ON_TRIAL, _window_as_mask)
