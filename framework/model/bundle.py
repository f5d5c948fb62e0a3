"""A bundle: the parameters that are stored, moved and updated together."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from framework.model.encodings.encoding import Encoding
from framework.store.layout import Layout
from framework.store.state import Form


@dataclass(frozen=True)
class Bundle:
    """Parameters that share flat buffers: those of the same layers, dtype and trainability.

    Frozen ones may be packed. The store and the link then have their bytes, and only the layers see their values.
    """

    layers: tuple[int, ...]  # that use them
    layout: Layout  # of their values
    gathered: bool  # whether they are tables that the stem only looks rows up in
    fused: bool  # whether Headrace updates it, or the user's optimizer
    encodings: Mapping[str, Encoding] = field(default_factory=dict, hash=False)  # of all its parameters, or of none
    muon: bool = False  # whether they are matrices that Muon updates

    @cached_property
    def stored(self) -> Layout:
        """The layout that it has in the store and on the link."""
        if not self.encodings:
            return self.layout
        sizes = {name: encoding.nbytes for name, encoding in self.encodings.items()}
        return Layout.of({name: torch.empty(size, dtype=torch.uint8, device="meta") for name, size in sizes.items()})

    def form(self, of_adamw: Form) -> Form:
        """Returns the form of its state, in a job whose AdamW has this one."""
        return replace(of_adamw, second_moment=not self.muon) if self.fused else Form(moments=False)

    def saved_bytes(self, of_adamw: Form) -> int:
        """Returns about what its weights and optimizer state take in a checkpoint."""
        stored = self.stored
        count = sum(entry.with_gap.stop - entry.start for entry in stored.entries)
        return self.form(of_adamw).bytes_of(count, stored.dtype, stored.trainable, gradient=False)

    def cut_into(self, shards: int) -> "Bundle":
        """Returns the bundle laid out for this many ranks. Muon needs each matrix whole on one of them."""
        return replace(self, layout=self.layout.uncut(shards)) if self.muon else self

    def decode(self, packed: Tensor, out: Tensor, compiled: bool) -> None:
        """Fills a flat buffer of `layout` from one of `stored`."""
        values = self.layout.views(out)
        for name, part in self.stored.views(packed).items():
            self.encodings[name].decode(part, values[name], compiled)

    def value_of(self, name: str, stored: Tensor) -> Tensor:
        """Returns a parameter's value, from the tensor that the store has for it."""
        return self.encodings[name].decoded(stored, self.layout.dtype) if self.encodings else stored
