"""Makes known values for trying a channel at start-up, since a link can lose or spoil data with no error."""

import torch
from torch import Tensor

from framework.plan.program import Channel

_COUNT = 1 << 18  # 1 MiB, which is past what transports carry inline, and still in the allocator's pool of small blocks


def trial(channel: Channel, rank: int) -> tuple[Tensor, slice, Tensor]:
    """Returns the tensor that `rank` passes to the channel, the part that is defined afterwards, and its due value."""
    ranks = channel.ranks
    width, place = _COUNT // len(ranks), ranks.index(rank)
    whole, shard = slice(0, width * len(ranks)), slice(width * place, width * (place + 1))

    def pattern(owner: int, part: slice) -> Tensor:
        """Whole numbers, small enough that fp32 sums them exactly in any order."""
        return ((torch.arange(part.start, part.stop) * 40503 + owner * 7919) % ((1 << 24) // len(ranks) - 1)).float()

    if channel.purpose == "scatter":
        return pattern(rank, whole), shard, torch.stack([pattern(owner, shard) for owner in ranks]).sum(0)
    expected, given = pattern(ranks[0], whole), torch.full((whole.stop,), torch.nan)
    if channel.purpose == "gather":
        given[shard] = expected[shard]
    elif place == 0:
        given.copy_(expected)
    return given, whole, expected
