"""Variable-length attention, as one of transformers' attention functions. On a GPU it builds no mask.

It keeps packed documents apart, and has sliding windows, sinks, soft caps and heads of up to 512 features.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from framework.errors import warn_once
from framework.model.kernels.attention import WIDEST_FOR_FLASH, WIDEST_HEAD, fused_attention, masked_attention
from framework.model.kernels.documents import document_numbers
from framework.model.kernels.trial import TRIAL_LENGTH, disagreement
from framework.ops.device import has_bf16_kernels
from framework.ops.torch_private import flash_attention, mark_dynamic

NAME, ON_TRIAL = "headrace_packed", "headrace_packed_on_trial"


class Unsupported(Exception):
    """The model asks for something that the kernel cannot do."""


class AttentionCall(NamedTuple):
    """The sizes and options with which a kind of block calls attention."""

    heads: int
    key_heads: int
    width: int
    value_width: int
    has_sinks: bool
    sliding_window: int | None
    softcap: float | None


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
    if device.type == "cuda" and not has_bf16_kernels(dtype, device):
        warn_once("Variable-length attention needs bf16 and an Ampere GPU or later, so a slower mask is used.")


def _attend(
    module: nn.Module | None,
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
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attends causally within each document.

    Takes rows x heads x tokens x features, and gives rows x tokens x heads x features. `s_aux` has the sinks.
    """
    rows, _, length, width = query.shape
    for name, other in {"attention_mask": attention_mask, **others}.items():
        if isinstance(other, Tensor | float):
            raise Unsupported(f"its attention takes {name}")
    if cu_seq_lens_q is None or key.shape[2] != length:
        raise Unsupported("its attention is not told where documents start")
    if width % 8 or not value.shape[-1] <= width <= WIDEST_HEAD:
        raise Unsupported(f"its attention heads are {width} wide")
    is_plain = s_aux is None and not softcap and width <= WIDEST_FOR_FLASH
    if dropout and not is_plain:
        raise Unsupported("its attention has dropout beside sinks, a soft cap or wide heads")
    scale, cap = width**-0.5 if scaling is None else scaling, float(softcap or 0)

    if not has_bf16_kernels(query.dtype, query.device):
        mask = _mask(cu_seq_lens_q, rows, length, sliding_window or length)
        if is_plain:
            output = nn.functional.scaled_dot_product_attention(
                query, key, value, mask, dropout, scale=scale, enable_gqa=True
            )
        else:
            output = masked_attention([query, key, value], s_aux, mask, scale, cap)
        return output.transpose(1, 2).contiguous(), None

    wide = value if value.shape[-1] == width else nn.functional.pad(value, (0, width - value.shape[-1]))
    flat = [part.transpose(1, 2).flatten(0, 1).contiguous() for part in (query, key, wide)]
    if is_plain:
        window = {"window_size_left": sliding_window - 1, "window_size_right": 0} if sliding_window else {}
        # torch.nn.attention.varlen wraps this op, but has no dropout, and torch.func cannot differentiate it.
        bounds = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
        output = flash_attention(*flat, *bounds, dropout, True, False, scale=scale, **window)[0]
    else:
        output = fused_attention(flat, s_aux, cu_seq_lens_q, max_length_q, sliding_window or 0, scale, cap)
    return output.unflatten(0, (rows, length))[..., : value.shape[-1]], None


def _mask(bounds: Tensor, rows: int, length: int, window: int) -> Tensor:
    documents = document_numbers(bounds, rows, length, bounds.device)[:, None]
    tokens = torch.arange(length, device=bounds.device)
    behind = tokens[:, None] - tokens
    return (documents[..., :, None] == documents[..., None, :]) & (behind >= 0) & (behind < window)


@contextlib.contextmanager
def on_trial(config: Any) -> Iterator[set[AttentionCall]]:
    """Switches the model of this text config over for a trial. Yields the set of the calls that it then makes."""
    calls: set[AttentionCall] = set()
    transformers.AttentionInterface.register(ON_TRIAL, functools.partial(_attend_on_trial, calls))
    original, config._attn_implementation = config._attn_implementation, ON_TRIAL
    try:
        yield calls
    finally:
        config._attn_implementation = original


def _window_as_mask(local_size: int | None = None, **others: Any) -> int | None:
    return local_size


def _attend_on_trial(
    calls: set[AttentionCall], module: nn.Module, *inputs: Any, attention_mask: Any = None, **options: Any
) -> Any:
    """Attends as `_attend` does, but refuses a model whose sliding window is only in its mask.

    No short trial would show that such a window is lost. Here the "mask" is the window's size, from `_window_as_mask`.
    """
    window = options.get("sliding_window")
    if (inputs[3] if len(inputs) > 3 else attention_mask) != window:
        raise Unsupported("its window is only in its mask")
    query, key, value = inputs[:3]
    sizes = query.shape[1], key.shape[1], query.shape[-1], value.shape[-1]
    call = AttentionCall(*sizes, options.get("s_aux") is not None, window, options.get("softcap"))
    calls.add(call)
    # A trial runs without dropout, so it would not meet the refusal that training would.
    if getattr(module, "attention_dropout", 0) and (call.has_sinks or call.softcap or call.width > WIDEST_FOR_FLASH):
        options["dropout"] = module.attention_dropout
    return _attend(module, query, key, value, None, *inputs[4:], **options)


def kernel_disagreement(calls: set[AttentionCall], dtype: torch.dtype, device: torch.device) -> str:
    """Tries the GPU's kernel for each call against the masked form in fp32. Says how it differs, or returns ""."""
    if not has_bf16_kernels(dtype, device):
        return ""
    noise = torch.Generator().manual_seed(0)
    positions = torch.arange(TRIAL_LENGTH) % (TRIAL_LENGTH * 2 // 3)
    for call in calls:
        inputs = {
            "query": torch.randn(1, call.heads, TRIAL_LENGTH, call.width, generator=noise),
            "key": torch.randn(1, call.key_heads, TRIAL_LENGTH, call.width, generator=noise),
            "value": torch.randn(1, call.key_heads, TRIAL_LENGTH, call.value_width, generator=noise),
            "s_aux": torch.randn(call.heads, generator=noise) if call.has_sinks else None,
        }
        options = arguments(positions, TRIAL_LENGTH, device)
        options |= {"sliding_window": call.sliding_window, "softcap": call.softcap, "attention_mask": None}
        attend = functools.partial(_attend, None, **options)
        if obstacle := disagreement(attend, attend, inputs, device, dtype):
            return f"the kernel is dropped: {obstacle}"
    return ""


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(ON_TRIAL, _window_as_mask)
