"""Splits the first backward passes of a step, so that the weights' gradients are made in the bubble at its end.

A rank waits for the first gradient to come back through all the ranks after it, which are idle again at the end of the
step. So each first makes only the input's gradient of a few micro-batches, and leaves their weights' until then:

    rank 0   Fa Fb Fc .. .. .. .. .. Ba Ba Ba Bb Bb Bb Bc Bc Bc          without the split
    rank 1   .. Fa Fb Fc .. Ba Ba Ba Bb Bb Bb Bc Bc Bc .. .. ..

    rank 0   Fa Fb Fc .. .. .. .. Ba Ba Ba Bb Bb Bb Bc Bc Bc             I: the input's gradient alone
    rank 1   .. Fa Fb Fc .. Ia Ia Bb Bb Bb Bc Bc Bc Wa Wa Wa             W: the weights' gradients

The weights' half recomputes the block, as a whole backward pass does. That repeats work, but only in the bubble, and
no activations wait for it: just the block's input, its output's gradient and its accumulator, all in planned slots.
"""

from framework.plan.placement import Placement
from framework.plan.profile import Profile
from framework.plan.turns import SplitTurn, Turn, WeightsTurn

_WORTHWHILE = 0.5  # the share of a block that must be trained. LoRA's gradients take too little time to be put off


def with_weights_turns(turns: list[Turn], profile: Profile, placement: Placement) -> list[Turn]:
    """Adds a last turn for the weights' gradients that a turn puts off, or makes that turn whole where it must be.

    A kept block has one graph for both halves. A short lookahead means that there is no memory to spare.
    """
    settled, later = [], []
    for turn in turns:
        if isinstance(turn, SplitTurn):
            (layer,) = turn.layers
            may_split = layer not in placement.kept and placement.lookahead > 1
            if turn.deferred and may_split and _trained_share(profile, layer) >= _WORTHWHILE:
                later.append(WeightsTurn(False, turn.layers, turn.deferred))
            else:
                turn = Turn(False, turn.layers, turn.micro_batches)
        settled.append(turn)
    return [*settled, *later]


def input_half_seconds(profile: Profile, layer: int) -> float:
    """Estimates the time to recompute a block and make its input's gradient alone.

    A matrix's gradient is one matmul of the same size as that of its forward pass.
    """
    forward, backward = profile.layers[layer].recomputing
    return max(backward - forward * _trained_share(profile, layer), backward / 2)


def _trained_share(profile: Profile, layer: int) -> float:
    bundles = [profile.bundles[bundle] for bundle in profile.bundles_of([layer])]
    return sum(bundle.count for bundle in bundles if bundle.trainable) / max(sum(b.count for b in bundles), 1)
