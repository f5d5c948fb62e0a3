"""Reads a model's `quantization_config`, and refuses by name what no decoder here reads."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.errors import require

_KEY = "quantization_config"
_SUPPORTED = (
    "Headrace reads NF4 and FP4 of bitsandbytes, MXFP4, block-wise FP8, and int4 of compressed-tensors. "
    "Use such a release of the model, or the one in bf16."
)


class Int4Scheme(NamedTuple):
    """How compressed-tensors has quantized some of a model's layers."""

    group: int | None  # None for one scale in each row
    symmetric: bool


@dataclass(frozen=True)
class QuantizationMethod:
    """What a `quantization_config` says that the stored tensors do not."""

    name: str  # its quant_method
    block: tuple[int, int] = (128, 128)  # of fp8
    schemes: tuple[Int4Scheme, ...] = ()  # of compressed-tensors


def without_quantization(config: Any) -> tuple[Any, QuantizationMethod | None]:
    """Returns the config of the plain model, and how the checkpoint is quantized. `config` is not changed."""
    given = getattr(config, _KEY, None) or getattr(config.get_text_config(), _KEY, None)
    if not given:
        return config, None
    method = _method_of(given.to_dict() if hasattr(given, "to_dict") else given)
    plain = copy.deepcopy(config)
    _remove_quantization(plain)
    return plain, method


def _remove_quantization(config: Any) -> None:
    vars(config).pop(_KEY, None)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            _remove_quantization(part)


def _method_of(values: Any) -> QuantizationMethod:
    require(isinstance(values, dict), f"The model's {_KEY} is {values!r}, but must be a mapping")
    # Early checkpoints of bitsandbytes name no method.
    unnamed = "bitsandbytes" if values.get("load_in_4bit") or values.get("load_in_8bit") else "an unnamed method"
    name = values.get("quant_method") or unnamed
    name = getattr(name, "value", name)  # an enum, if the config is a loaded model's
    _require_readable(name in ("bitsandbytes", "mxfp4", "fp8", "compressed-tensors"), name)
    if name == "bitsandbytes":
        _require_readable(not values.get("load_in_8bit"), "bitsandbytes in 8 bits")
    if name == "fp8":
        return QuantizationMethod(name, block=_fp8_block(values))
    if name == "compressed-tensors":
        return QuantizationMethod(name, schemes=_int4_schemes(values))
    return QuantizationMethod(name)


def _fp8_block(values: dict[str, Any]) -> tuple[int, int]:
    _require_setting("fp8", values, "fmt", (None, "e4m3"))
    _require_setting("fp8", values, "activation_scheme", (None, "dynamic"))
    block = values.get("weight_block_size", (128, 128))
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    _require_readable(is_pair and all(map(is_count, block)), f"fp8 with weight_block_size={block}")
    return block[0], block[1]


def _int4_schemes(values: dict[str, Any]) -> tuple[Int4Scheme, ...]:
    method = "compressed-tensors"
    for key in ("kv_cache_scheme", "transform_config"):
        _require_readable(not values.get(key), f"{method} with a {key}")
    _require_setting(method, values.get("sparsity_config") or {}, "format", (None, "dense"))
    groups = values.get("config_groups") or {}
    _require_readable(groups and isinstance(groups, dict), f"{method} with no config_groups")
    schemes = []
    for name, group in groups.items():
        _require_readable(isinstance(group, dict) and group.get("weights"), f"{method} with no weights in {name}")
        _require_setting(method, group if group.get("format") else values, "format", ("pack-quantized",))
        for key in ("input_activations", "output_activations"):
            _require_readable(not group.get(key), f"{method} with quantized {key}")
        weights = group["weights"]
        _require_setting(method, weights, "num_bits", (4,))
        _require_setting(method, weights, "type", (None, "int"))
        _require_setting(method, weights, "strategy", ("group", "channel"))
        # These orders act during calibration alone. The others store the columns' groups in a `weight_g_idx`.
        _require_setting(method, weights, "actorder", (None, False, "weight", "static"))
        by_channel = weights["strategy"] == "channel"
        size = None if by_channel else weights.get("group_size")
        _require_readable(by_channel or is_count(size), f"{method} with group_size={size}")
        schemes.append(Int4Scheme(size, bool(weights.get("symmetric", True))))
    return tuple(schemes)


def is_count(value: object) -> bool:
    """Whether a value from JSON is a whole number above zero."""
    return type(value) is int and value > 0


def _require_setting(method: str, values: dict[str, Any], key: str, readable: tuple[object, ...]) -> None:
    _require_readable(values.get(key) in readable, f"{method} with {key}={values.get(key)}")


def _require_readable(condition: object, variant: str) -> None:
    require(condition, f"The model's weights are quantized by {variant}, which is not supported. {_SUPPORTED}")
