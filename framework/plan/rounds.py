"""Splits a step that is too large to run at once into rounds. This is gradient accumulation on the host.

A layer holds its inputs for all the micro-batches of a program, so memory grows with their number. A step in rounds
runs one shorter program several times, and each fp32 gradient waits on the host in between:

               round 1              round 2              round 3
    optimizer  U1 U2
    upload        w1 w2    w2 w1    w1 w2    s2 s1       w1 w2    s2 s1       s: a gradient's sum so far
    compute          F1 F2 B2 B1       F1 F2    B2 B1       F1 F2    B2 B1
    download                  s2 s1                s2 s1                g2 g1    g: the finished gradient

That costs 4 bytes of host memory for each trained parameter, so a step runs at once wherever it can.
"""

import math

from framework.errors import require
from framework.plan.ownership import Owners

# Micro-batches of one replica.
MOST_IN_A_STEP = 10_000
MOST_WITH_ROUTER_LOSS = 1_000  # which allows no rounds
MOST_IN_A_ROUND = 256  # a longer program would take minutes to plan

_ROUND_TOKENS = 1 << 16  # enough work to hide the transfers of the sums
_MICRO_BATCHES_A_POSITION = 4  # that keep a pipeline busy


def require_within_limit(micro_batches: int, pooled: bool) -> None:
    """Refuses a step of more micro-batches for each replica than can be planned and run."""
    limit, condition = (MOST_WITH_ROUTER_LOSS, " with a router loss") if pooled else (MOST_IN_A_STEP, "")
    require(
        micro_batches <= limit,
        f"A step has {micro_batches:,} micro-batches for each replica, but the limit is {limit:,}{condition}. "
        "Lower train.batch_size, or raise train.micro_batch_size.",
    )


def round_sizes(micro_batches: int, tokens: int, owners: Owners, pooled: bool) -> list[int]:
    """Returns the round sizes to try, best first, for a step of `micro_batches` that have `tokens` each.

    `pooled` says that there is a router loss. That needs all forward passes before any backward pass, and so the whole
    step at once.
    """
    if pooled:
        return [micro_batches]
    sizes = [micro_batches] if micro_batches <= MOST_IN_A_ROUND else []
    # Each position that takes turns at the head needs one, and a pipeline with only one would run a rank at a time.
    fewest = max(len(owners.positions[owners.head]), min(owners.depth, 2))
    enough = max(math.ceil(_ROUND_TOKENS / tokens), _MICRO_BATCHES_A_POSITION * owners.depth)
    size = min(enough, MOST_IN_A_ROUND, math.ceil(micro_batches / 2))
    while size:
        rounds = math.ceil(micro_batches / size)
        evened = math.ceil(micro_batches / rounds)
        sizes.append(min(max(evened, fewest), micro_batches))
        size //= 2
    return list(dict.fromkeys(sizes))
