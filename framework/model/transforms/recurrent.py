"""Puts chunked kernels into a model's delta nets, state-space blocks and short convolutions, after a trial of each."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.errors import first_line, warn_once
from framework.model.batch import MicroBatch
from framework.model.kernels import convolution, fla, recurrences, selective_scan
from framework.model.kernels.linear_attention import MOST_KEYS
from framework.model.kernels.rebinding import own_globals
from framework.model.kernels.trial import TRIAL_LENGTH, Function, disagreement
from framework.model.tokens import TokenChain
from framework.model.transforms.on_noise import additions, on_noise
from framework.ops.device import has_bf16_kernels

log = logging.getLogger(__name__)

Arguments = dict[str, Any]
_SLOWER_DECAY = 32  # with noise for weights, a state would be forgotten before it reached the next chunk
_DOCUMENT_BOUNDS = (0, 37, 38, 101, TRIAL_LENGTH)


class _Replacement(NamedTuple):
    what: str
    kernel: Function
    for_trial: Callable[[Arguments], Arguments] = lambda arguments: {}  # changes to the model's call


_DELTA_RULE = "torch_chunk_gated_delta_rule"
_STATE_SPACE = "mamba2_chunk_scan"
_REPLACEMENTS = {
    "causal_conv1d_fn": _Replacement("the short convolution", convolution.causal_convolution),
    _DELTA_RULE: _Replacement(
        "the gated delta rule", recurrences.gated_delta_rule, lambda arguments: {"g": arguments["g"] / _SLOWER_DECAY}
    ),
    _STATE_SPACE: _Replacement(
        "the state-space scan",
        recurrences.state_space_scan,
        # The reference's memory grows with the square of its chunk.
        lambda arguments: {"A": arguments["A"] / _SLOWER_DECAY, "chunk_size": 16},
    ),
    "mamba_selective_scan": _Replacement(
        "the selective scan", selective_scan.selective_scan, lambda arguments: {"A": arguments["A"] / _SLOWER_DECAY}
    ),
}
# Kernels for a whole mixer, whose plain forms return None, so that the mixer goes on to the functions above.
_BYPASSES = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")


class RecurrentKernels:
    """The functions that one model's recurrent layers call. They begin as transformers' plain torch ones."""

    def __init__(self, model: nn.Module) -> None:
        self._scopes = own_globals(model, [*_REPLACEMENTS, *_BYPASSES])

    def choose(self, chain: TokenChain) -> list[str]:
        """Replaces each function whose kernel passes its trial, and warns of the others. Names those replaced."""
        chosen = []
        for scope in self._scopes:
            for name, arguments in _calls_in(scope, chain).items():
                if kernel := _tried_kernel(name, scope[name], arguments, chain):
                    scope[name] = kernel
                    chosen.append(_REPLACEMENTS[name].what)
        return chosen


def _calls_in(scope: dict[str, Any], chain: TokenChain) -> dict[str, Arguments]:
    """Runs the model on noise, and returns arguments for a trial of each function that it calls."""
    calls: dict[str, Arguments] = {}
    own = {name: scope[name] for name in _REPLACEMENTS if name in scope}

    def recording(name: str) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(inspect.signature(own[name]).parameters, args, strict=False)) | kwargs
            arguments = {key: _plain(value) for key, value in given.items()}
            calls[name] = arguments | _REPLACEMENTS[name].for_trial(arguments)
            return own[name](**calls[name])

        return call

    ids = torch.ones(1, TRIAL_LENGTH, dtype=torch.int64)
    scope.update({name: recording(name) for name in own})
    try:
        with on_noise(chain, TRIAL_LENGTH) as hidden:
            additions(chain, MicroBatch(ids, ids), hidden)
    except Exception as error:  # a model's code may raise anything
        warn_once(f"The recurrent layers run the model's own, slower code, since a trial failed: {first_line(error)}")
        return {}
    finally:
        scope.update(own)
    return calls


def _plain(value: Any) -> Any:
    return value.as_subclass(Tensor).contiguous() if isinstance(value, Tensor) else value


def _tried_kernel(name: str, own: Function, arguments: Arguments, chain: TokenChain) -> Function | None:
    """Returns the best kernel for this function that agrees with it, if any does."""
    what, kernel, _ = _REPLACEMENTS[name]
    too_long = name == _DELTA_RULE and arguments["key"].shape[-1] > MOST_KEYS
    device, dtype = chain.device, chain.structure.inputs[1].dtype
    if name == _DELTA_RULE and has_bf16_kernels(dtype, device):
        obstacle = "it is not installed"
        if fla.is_installed():
            obstacle = disagreement(own, fla.gated_delta_rule, arguments, device, dtype)
            # The model's own code knows no documents, so on a packed row the library is held to Headrace's.
            packed = arguments | {"cu_seqlens": torch.tensor(_DOCUMENT_BOUNDS, dtype=torch.int32)}
            obstacle = obstacle or disagreement(kernel, fla.gated_delta_rule, packed, device, dtype)
        if not obstacle:
            log.info("The gated delta rule runs on flash-linear-attention.")
            return fla.gated_delta_rule
        log.log(
            logging.WARNING if fla.is_installed() else logging.INFO,
            "The gated delta rule runs on Headrace's kernels, which take about a seventh of a Qwen3.5 block's time. "
            "flash-linear-attention (the fla extra) may be faster, but %s",
            obstacle,
        )
    if obstacle := disagreement(own, kernel, arguments, device, dtype):
        warn_once(f"The kernel for {what} is dropped, and the model's own, slower code runs, since {obstacle}")
        return None
    if (
        device.type == "cuda"
        and name in (_DELTA_RULE, _STATE_SPACE)
        and (too_long or not has_bf16_kernels(dtype, device))
    ):
        need = f"keys of at most {MOST_KEYS} features" if too_long else "bf16 and an Ampere GPU or later"
        warn_once(f"The GPU kernels for {what} need {need}, so a slower loop is used.")
    return kernel
