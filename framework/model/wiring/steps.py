"""What each layer does to named values in one micro-batch, and which of those are alive between the layers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from framework.model.tracing.standins import Side
from framework.model.tracing.structure import NotAChain
from framework.model.wiring.arguments import leaves, mapped
from framework.model.wiring.packing import SlotLayout, Spec
from framework.ops.torch_private import tree_leaves


@dataclass(frozen=True)
class Input:
    """Marks the place of a carried tensor among arguments, by its position in the call's `inputs`."""

    position: int


def filled(template: Any, inputs: Sequence[Tensor]) -> Any:
    """Returns a copy of the arguments with these tensors in their places."""
    return mapped(template, lambda leaf: inputs[leaf.position] if isinstance(leaf, Input) else leaf)


def output_name(block: int, position: int = 0) -> str:
    """Names one of the tensors that a block gives. The first is its hidden state."""
    return f"output {position} of block {block}"


@dataclass(frozen=True)
class Glue:
    """An operation of the model's `forward` between two blocks, such as adding image features to the hidden state."""

    function: Callable[..., Any]
    arguments: Side
    inputs: list[str]
    outputs: dict[int, str]  # by position among the leaves of its result, which the inputs in `changed` follow
    changed: tuple[int, ...] = ()  # the inputs that it overwrites
    fault: str = ""  # why it could not be repeated, if so

    def run(self, values: dict[str, Tensor]) -> None:
        """Adds its results to the values. It overwrites only copies."""
        inputs = [values[name].clone() if at in self.changed else values[name] for at, name in enumerate(self.inputs)]
        args, kwargs = filled(self.arguments, inputs)
        results = tree_leaves(self.function(*args, **kwargs)) + [inputs[at] for at in self.changed]
        values.update({name: results[position] for position, name in self.outputs.items()})


@dataclass(frozen=True)
class LayerStep:
    """One layer's work: a call of its block, unless the model skips that, and then the glue that follows it."""

    side: Side | None = None
    inputs: list[str] = field(default_factory=list)  # of the block. The first is its hidden state
    outputs: dict[int, str] = field(default_factory=dict)  # by position in its result, which its writes follow
    glue: list[Glue] = field(default_factory=list)
    outline: Any = None  # of that result and those writes, in `meta` tensors

    @property
    def made(self) -> list[str]:
        return [*self.outputs.values(), *(name for operation in self.glue for name in operation.outputs.values())]

    @property
    def read(self) -> list[str]:
        """The values that it takes from earlier layers."""
        names, made = self.inputs + [name for operation in self.glue for name in operation.inputs], set(self.made)
        return [name for name in dict.fromkeys(names) if name not in made]

    @property
    def constants(self) -> list[Any]:
        """The block's arguments that every rank makes for itself."""
        return [leaf for leaf in leaves(self.side) if not isinstance(leaf, Input)]

    def giving(self, wanted: Collection[str]) -> "LayerStep":
        """Returns the step without the glue and the outputs that lead to none of the wanted values."""
        live, glue = set(wanted), list[Glue]()
        for operation in reversed(self.glue):
            if not live.isdisjoint(operation.outputs.values()):
                glue.insert(0, operation)
                live.update(operation.inputs)
        return replace(self, outputs={at: name for at, name in self.outputs.items() if name in live}, glue=glue)


@dataclass(frozen=True)
class Wiring:
    """One micro-batch's way through the layers."""

    steps: list[LayerStep]  # of each block
    packings: dict[int, SlotLayout]  # of each layer's input
    # The stem's values that are no floats, as the trace found them. A profile needs them, since they decide shapes.
    selectors: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(steps: Sequence[LayerStep], specs: Mapping[str, Spec], head: Sequence[str]) -> "Wiring":
        """Works back from the values that the head reads. Each boundary gets those that a later layer reads."""
        live = list(head)  # the longest-lived come first, so those that pass through a layer lie together
        packings = {len(steps) + 1: SlotLayout({name: specs[name] for name in live})}
        needed: list[LayerStep] = []
        for index in reversed(range(len(steps))):
            step = steps[index].giving(live)
            if step.side is not None and 0 not in step.outputs:
                raise NotAChain(f"nothing uses the output of block {index}")
            for operation in step.glue:
                if operation.fault:
                    raise NotAChain(f"after block {index} it {operation.fault}")
            made = set(step.made)
            live = [name for name in dict.fromkeys(live + step.read) if name not in made]
            packings[index + 1] = SlotLayout({name: specs[name] for name in live})
            needed.insert(0, step)
        return Wiring(needed, packings)

    @property
    def last(self) -> int:
        """The last block that is called."""
        return max(index for index, step in enumerate(self.steps) if step.side is not None)
