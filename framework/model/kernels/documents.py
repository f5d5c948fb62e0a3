"""Tells kernels where the documents of packed rows begin."""

import torch
from torch import Tensor


def document_numbers(bounds: Tensor | None, rows: int, length: int, device: torch.device) -> Tensor:
    """Gives each token, as rows x length, a number that only the tokens of its document have.

    `bounds` are the documents' first tokens, counted over all rows, and then the end. Without them a row is one.
    """
    if bounds is None:
        return torch.arange(1, rows + 1, dtype=torch.int32, device=device)[:, None].expand(rows, length)
    tokens = torch.arange(rows * length, dtype=bounds.dtype, device=device)
    return torch.searchsorted(bounds, tokens, right=True, out_int32=True).view(rows, length)
