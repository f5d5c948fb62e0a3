"""A bundle: the parameters that are stored, moved and updated together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from framework.model.encodings.encoding import Encoding
from framework.store.layout import Layout


@dataclass(frozen=True)
class Bundle:
    """Parameters that share flat buffers: those of the same layers, dtype and trainability.

    Frozen ones may be packed. The store and the link then have their bytes, and only the layers see their values.
    """

    layers: tuple[int, ...]  # that use them
    layout: Layout  # of their values
    gathered: bool  # whether they are tables that the stem only looks rows up in
    fused: bool  # whether the fused AdamW updates it, or the user's optimizer
    encodings: Mapping[str, Encoding] = field(default_factory=dict, hash=False)  # of all its parameters, or of none

    @cached_property
    def stored(self) -> Layout:
        """The layout that it has in the store and on the link."""
        if not self.encodings:
            return self.layout
        sizes = {name: encoding.nbytes for name, encoding in self.encodings.items()}
        return Layout.of({name: torch.empty(size, dtype=torch.uint8, device="meta") for name, size in sizes.items()})

    def decode(self, packed: Tensor, out: Tensor, compiled: bool) -> None:
        """Fills a flat buffer of `layout` from one of `stored`."""
        values = self.layout.views(out)
        for name, part in self.stored.views(packed).items():
            self.encodings[name].decode(part, values[name], compiled)

    def value_of(self, name: str, stored: Tensor) -> Tensor:
        """Returns a parameter's value, from the tensor that the store has for it."""
        return self.encodings[name].decoded(stored, self.layout.dtype) if self.encodings else stored
