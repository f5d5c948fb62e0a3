"""A model's parameters and buffers, divided among its layers and grouped into bundles."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from framework.errors import require
from framework.model.bundle import Bundle
from framework.model.encodings.encoding import Encoding
from framework.model.tensors import aliases, install
from framework.model.tracing.structure import Structure, layer_holding
from framework.store.layout import Layout

log = logging.getLogger(__name__)


class LayeredModel:
    """What the store and the planner know of a model. `Chain` adds how its layers run."""

    def __init__(self, model: Any, device: torch.device, structure: Structure) -> None:
        self.model = model
        self.device = device
        self.structure = structure
        self.blocks = [model.get_submodule(name) for name in structure.blocks]
        self.head = len(self.blocks) + 1
        self.parameters: dict[str, Tensor] = {name: model.get_parameter(name) for name in structure.users}
        self.paused: frozenset[str] = frozenset()  # trainable parameters that get no gradient for now
        self._encodings: Mapping[str, Encoding] = {}
        self._muon = False
        self.bundle(unfused=())
        self._aliases = aliases(model)
        self._first_name = {alias: name for name, group in self._aliases.items() for alias in group}
        stored = model.state_dict().keys()
        self._stored_buffers: dict[int, list[str]] = defaultdict(list)
        for name, _ in model.named_buffers():
            if name in stored:
                in_head = name.rpartition(".")[0] in self.structure.in_head
                self._stored_buffers[self.head if in_head else self._layer_holding(name)].append(name)

    def bundle(self, unfused: Collection[str]) -> None:
        """Groups the parameters into `self.bundles`.

        `unfused` names those that the user's optimizer updates. They have no moments, and so get bundles of their own.
        """
        groups: dict[tuple[Any, ...], dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self.parameters.items():
            supported = parameter.dtype in (torch.float32, torch.bfloat16, torch.float16) or not parameter.requires_grad
            require(supported, f"{name} is {parameter.dtype}, but only fp32, bf16 and fp16 parameters can be trained")
            layers = self.structure.users[name]
            gathered = name in self.structure.gathered
            fused = name not in unfused
            packed = name in self._encodings
            muon = self._muon and self._is_block_matrix(name)
            groups[layers, gathered, fused, packed, muon, parameter.dtype, parameter.requires_grad][name] = parameter
        bundles = []
        for (layers, gathered, fused, packed, muon, *_), members in groups.items():
            encodings = {name: self._encodings[name] for name in members if packed}
            bundles.append(Bundle(layers, Layout.of(members), gathered, fused, encodings, muon))
        self.bundles = sorted(bundles, key=lambda bundle: bundle.layers)

    def pack(self, encodings: Mapping[str, Encoding]) -> None:
        """Has these frozen parameters stored packed, in bundles of their own. The engine then loads their bytes."""
        self._encodings = encodings
        self._bundle_again()

    def use_muon(self) -> None:
        """Gives the blocks' trained matrices bundles of their own, for Muon to update."""
        if self._muon:
            return
        self._muon = True
        self._bundle_again()
        trained = {name: weight.numel() for name, weight in self.parameters.items() if weight.requires_grad}
        taken = sum(count for name, count in trained.items() if self._is_block_matrix(name))
        require(taken, "optimizer=muon updates the blocks' matrices, but none is trained. Use optimizer=adamw.")
        log.info("Muon updates %s parameters, and AdamW %s", f"{taken:,}", f"{sum(trained.values()) - taken:,}")

    def _bundle_again(self) -> None:
        self.bundle(unfused=[name for bundle in self.bundles if not bundle.fused for name in bundle.layout.names])

    def _is_block_matrix(self, name: str) -> bool:
        """Whether it is a trained matrix that only blocks use. Fused experts' biases have two dimensions too."""
        parameter = self.parameters[name]
        in_blocks = all(0 < layer < self.head for layer in self.structure.users[name])
        return in_blocks and parameter.requires_grad and parameter.ndim == 2 and not name.endswith("bias")

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Puts these tensors into the model, as the parameters or buffers of those names."""
        install(self.model, tensors, self._aliases)
        self.parameters |= {name: self.model.get_parameter(name) for name in tensors if name in self.parameters}

    def unbind(self, names: Iterable[str]) -> None:
        """Puts the named parameters back on the meta device, so that the model holds none of their memory."""
        self.bind({name: torch.empty_like(self.parameters[name], device="meta") for name in names})

    def move_buffers(self, layers: Iterable[int]) -> None:
        """Moves these layers' buffers to the device.

        Those outside the blocks move on every rank, since the side arguments come from them.
        """
        wanted = {
            0,
            *(self._layer_holding(self.structure.blocks[layer - 1]) for layer in layers if 0 < layer < self.head),
        }
        buffers = self.model.named_buffers()
        self.bind({name: buffer.to(self.device) for name, buffer in buffers if self._layer_holding(name) in wanted})

    def trained_by(self, layer: int) -> dict[str, Tensor]:
        """Returns the parameters that get a gradient from this layer, by name."""
        layouts = [bundle.layout for bundle in self.bundles if layer in bundle.layers and bundle.layout.trainable]
        return {name: self.parameters[name] for layout in layouts for name in layout.names if name not in self.paused}

    def stored_buffers(self, layer: int) -> dict[str, Tensor]:
        """Returns the layer's buffers that belong in a checkpoint. Training may change them."""
        return {name: self.model.get_buffer(name) for name in self._stored_buffers.get(layer, ())}

    def _buffer_copies(self, layer: int) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.stored_buffers(layer).items()}

    def _layer_holding(self, name: str) -> int:
        return layer_holding(self.structure.blocks, name)
