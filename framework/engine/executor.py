"""Performs a program's actions on real tensors. Each kind of action has one handler here.

`lanes.py` decides when a handler runs, and `memory.py` which tensor a buffer stands for.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from framework import ops
from framework.distributed import activity
from framework.distributed.links import Links
from framework.distributed.world import World
from framework.engine.lanes import Lanes
from framework.engine.memory import Memory
from framework.engine.recorder import Recorder
from framework.engine.router_load import RouterLoad
from framework.engine.shards import Shards
from framework.engine.sums import Sums
from framework.errors import HeadraceError
from framework.model.batch import Feed
from framework.model.chain import Chain
from framework.model.hf.initialize import seed_from
from framework.objectives.objective import Objective, Score
from framework.ops.device import own_random_state, seed_all
from framework.ops.streams import Stream
from framework.optim.adamw import AdamW, Update
from framework.plan.program import RELAYS, Action, Buffer, Channel, Kind, Program, Role
from framework.plan.saving import Saving


class LayerRunner(Protocol):
    """What a forward pass asks of a chain. Generation gives another runner, whose blocks have a cache."""

    def feed(self, batch: Any) -> Feed: ...

    def sides(self, feed: Any) -> object: ...

    def forward(self, layer: int, feed: Any, hidden: Tensor | None, keep: bool, saving: Saving) -> Tensor: ...


@dataclass
class Run:
    """The state of one step or evaluation, over all its rounds: what it was given, and what this rank found."""

    program: Program
    objective: Objective
    runner: LayerRunner
    seed: int
    scale: Tensor | None  # multiplies the summed loss before it is differentiated
    update: Update | None  # the last step's
    lr: float  # of early updates
    feeds: list[Feed] = field(default_factory=list)  # of this round
    start: int = 0  # how many of this replica's micro-batches earlier rounds took
    is_last_round: bool = True
    scores: list[Score] = field(default_factory=list)
    scored: list[int] = field(default_factory=list)  # in an evaluation, the micro-batch of each score among all
    squares: dict[int, Tensor] = field(default_factory=dict)  # the squared gradient norm of each shard
    sums: Sums = field(default_factory=Sums)
    not_finite: set[int] = field(default_factory=set)  # bundles of which some rank's shard is not
    updated_early: set[int] = field(default_factory=set)
    router_load: RouterLoad | None = None  # in training with a router loss

    def needs(self, action: Action) -> bool:
        """Whether the action has work in this round. Short steps and all rounds run one program, with all its waits."""
        if action.micro_batch is not None:
            return action.micro_batch < len(self.feeds)
        if action.kind is Kind.RESTORE:
            return self.start > 0
        if action.kind is Kind.OFFLOAD and action.writes[0].role is Role.STORED_ACCUMULATOR:
            return not self.is_last_round
        return self.is_last_round or action.kind not in (Kind.FINISH, Kind.OFFLOAD, Kind.EARLY_UPDATE)


@dataclass
class Executor:
    """Runs programs on one rank."""

    world: World
    chain: Chain
    objective: Objective
    memory: Memory
    links: Links
    optimizer: AdamW
    shards: Shards
    loss_scale: float = 1.0  # of the step that is running. Its `scale` has that in it, but a router loss has no `scale`

    def __post_init__(self) -> None:
        self._lanes = Lanes(self.world.device, self.world.timeout)

    @functools.cached_property
    def _beside_previews(self) -> Stream:
        return Stream.on(self.world.device)

    def run(
        self,
        program: Program,
        batches: Sequence[Any],
        seed: int,
        scale: float | None,
        lr: float,
        recorder: Recorder | None,
        objective: Objective | None = None,
        runner: LayerRunner | None = None,
    ) -> Run:
        """Takes this replica's share of the micro-batches through the program, in as many rounds as needed.

        `scale` multiplies the loss before it is differentiated, and is None in evaluation. The recorder times the first
        round. `objective` takes the place of the executor's own, and `runner` that of its chain.
        """
        device, replicas = self.world.device, self.world.replicas
        factor = None if scale is None else torch.tensor(scale, dtype=torch.float32, device=device)
        run = Run(program, objective or self.objective, runner or self.chain, seed, factor, self.optimizer.take(), lr)
        replica_batches = batches[self.world.replica :: replicas]
        most_per_replica = max(math.ceil(len(batches) / replicas), 1)  # so all replicas run the same rounds
        starts = range(0, most_per_replica, program.micro_batches)
        for start in starts:
            run.start, run.is_last_round = start, start == starts[-1]
            run.feeds = self._feeds(run, replica_batches[start : start + program.micro_batches])
            if self.chain.router and scale is not None:
                run.router_load = RouterLoad(self.world, self.chain.router, program, run.feeds, self.loss_scale)
            with own_random_state(device):
                self._lanes.run(program, lambda action: self.perform(run, action), self._abandon, recorder)
            self.chain.casts.drop()
            run.feeds = []
            run.update = recorder = None  # both are for the first round only
        return run

    def perform(self, run: Run, action: Action) -> None:
        """Runs one action on the calling thread, unless it has no work in this round."""
        if run.needs(action):
            self._HANDLERS[action.kind](self, run, action)

    def _feeds(self, run: Run, batches: Sequence[Any]) -> list[Feed]:
        """Puts a round's micro-batches on the device, with their side arguments.

        This comes before the lanes start, since a model may read from the device here, which waits behind every copy.
        """
        feeds = [run.runner.feed(batch) for batch in batches]
        with own_random_state(self.world.device):
            for micro_batch, feed in enumerate(feeds):
                seed_all(self.world.device, seed_from(run.seed, self._global_micro_batch(run, micro_batch)))
                run.runner.sides(feed)
        return feeds

    def _abandon(self, action: Action, error: BaseException) -> None:
        """Fails the parameters of an upload that will never run, so that no lane waits for them."""
        if action.kind in (Kind.FETCH, Kind.PREVIEW, Kind.GATHER):
            for parameter in self._parameters(action.index).values():
                ops.fail_(parameter, error)

    def _update(self, run: Run, action: Action) -> None:
        if run.update and action.index in run.program.placement.deferred:
            self.optimizer.apply_part(action.index, run.update, "moments" if action.kind is Kind.MOMENTS else "weights")
        elif run.update:
            slots = (self.memory.slot(run.program, buffer) for buffer in action.writes if buffer.role is Role.STAGING)
            self.optimizer.apply(action.index, run.update, staging=next(slots, None))

    def _relay(self, run: Run, action: Action) -> None:
        if run.update:
            # Queueing all relays at once would take the interpreter from the compute lane when it has no lead yet.
            activity.drain(Stream.in_use(self.world.device))
            part, staging = action.writes
            self.optimizer.relay(action.index, run.update, part.visit, RELAYS, self.memory.slot(run.program, staging))

    def _preview(self, run: Run, action: Action) -> None:
        own = Stream.in_use(self.world.device)
        activity.drain(own)  # for the same reason as a relay
        shard = self._upload(run, action)
        if run.update:
            slots = [self.memory.slot(run.program, buffer) for buffer in action.writes if buffer.role is Role.STAGING]
            # A piece's kernel waits for a gap between the model's. Meanwhile the other stream keeps the link busy.
            other = self._beside_previews
            other.wait(own.record())
            self.optimizer.preview(action.index, run.update, shard, list(zip((own, other), slots, strict=True)))
            own.wait(other.record())
        self._record(run, action)

    def _early_update(self, run: Run, action: Action) -> None:
        names = [name for name in self.chain.bundles[action.index].layout.names if name in run.sums.names]
        if names and action.index not in run.not_finite and self.memory.squares[action.index].isfinite():
            self.optimizer.apply_now(action.index, run.lr, names, self._tensor(run, action.reads[0]))
            run.updated_early.add(action.index)

    def _read_from_disk(self, run: Run, action: Action) -> None:
        self.shards.spilled.stage(action.index, self.memory.staging(action.writes[0]))

    def _fetch(self, run: Run, action: Action) -> None:
        self._upload(run, action)
        self._record(run, action)

    def _upload(self, run: Run, action: Action) -> Tensor:
        """Copies this rank's shard of the weights into their slot, and returns that copy."""
        shard = self.shards.part(action.index, self._tensor(run, action.writes[0]))
        if action.reads[0].role is Role.STAGED_WEIGHTS:
            source = self.memory.staging(action.reads[0])[: shard.nbytes].view(shard.dtype)
        else:
            source = self._tensor(run, action.reads[0])
        return shard.copy_(source, non_blocking=True)

    def _gather(self, run: Run, action: Action) -> None:
        assert isinstance(action.lane, Channel)
        self.links.gather(action.lane, self._tensor(run, action.writes[0]))
        self._record(run, action)

    def _decode(self, run: Run, action: Action) -> None:
        packed, values = self._tensor(run, action.reads[0]), self._tensor(run, action.writes[0])
        self.chain.bundles[action.index].decode(packed, values, self.chain.compiled)
        self._record(run, action)
        self._acquire(run, action)

    def _record(self, run: Run, action: Action) -> None:
        """Points the bundle's parameters at their slot, if this action is the one that completes the weights."""
        if action.writes[-1].role is Role.BINDING:
            views = self.chain.bundles[action.index].layout.views(self._tensor(run, action.writes[0]))
            ops.record_tensors(list(self._parameters(action.index).values()), list(views.values()), self.world.device)

    def _acquire(self, run: Run, action: Action) -> None:
        for name, parameter in self._parameters(action.index).items():
            ops.sync_device_(parameter, self.world.device, self.world.timeout, name)

    def _release(self, run: Run, action: Action) -> None:
        for parameter in self._parameters(action.index).values():
            ops.clear_(parameter)

    def _forward(self, run: Run, action: Action) -> None:
        feed, hidden = self._seeded_feed(run, action), self._read(run, action, Role.INPUT)
        layer, placement = action.index, run.program.placement
        if run.scale is not None:
            self.chain.casts.prepare(layer)
        output = run.runner.forward(layer, feed, hidden, layer in placement.kept, placement.saving(layer))
        slot = self._tensor(run, action.writes[0])
        if slot.shape != output.shape:  # a copy would broadcast
            raise HeadraceError(f"Layer {action.index} gave shape {list(output.shape)}, and not {list(slot.shape)}")
        slot.copy_(output)
        if run.router_load:
            run.router_load.count_forward_pass()

    def _loss(self, run: Run, action: Action) -> None:
        feed, hidden = self._seeded_feed(run, action), self._tensor(run, action.reads[0])
        self.chain.casts.drop()
        if run.scale is None:
            assert action.micro_batch is not None
            run.scores.append(run.objective.score(self.chain, feed, hidden))
            run.scored.append(self._global_micro_batch(run, action.micro_batch))
            return

        def accumulate(gradients: Mapping[str, Tensor]) -> None:
            run.sums.take(gradients)
            self._sum(run, action)

        gradient = self._tensor(run, action.writes[0])
        score = run.objective.score_and_differentiate(self.chain, feed, hidden, run.scale, gradient, accumulate)
        run.scores.append(score)

    def _backward(self, run: Run, action: Action) -> None:
        hidden, gradient = (self._read(run, action, role) for role in (Role.INPUT, Role.INPUT_GRADIENT))
        assert gradient is not None
        feed = self._seeded_feed(run, action)
        by_load = run.router_load.gradient() if run.router_load else None
        self.chain.casts.prepare(action.index, self.chain.is_called_in_backward(action.index, feed))
        input_only = action.kind is Kind.BACKWARD_INPUT
        result, gradients = self.chain.backward(action.index, feed, hidden, gradient, by_load, input_only)
        run.sums.take(gradients)
        # The second half of a split pass has no slot for the input's gradient, which the first half gave.
        if result is not None and action.writes[0].role is Role.INPUT_GRADIENT:
            self._tensor(run, action.writes[0]).copy_(result)

    def _sum(self, run: Run, action: Action) -> None:
        for buffer in action.writes:
            if buffer.role is Role.ACCUMULATOR:
                run.sums.add_up(buffer.owner, self.chain.bundles[buffer.owner].layout, self._tensor(run, buffer))

    def _scatter(self, run: Run, action: Action) -> None:
        assert isinstance(action.lane, Channel)
        bundle, whole = action.index, self._tensor(run, action.writes[0])
        self.links.scatter(action.lane, whole)
        # A parameter has a gradient if it has one on any rank. An early update is for all shards, or for none.
        names = self.chain.bundles[bundle].layout.names
        faulty = bundle in run.program.placement.early and not self.shards.is_finite(bundle, whole)
        has_gradient = [float(name in run.sums.names) for name in names]
        *counts, faults = self.links.tally(action.lane, [*has_gradient, faulty])
        run.sums.names.update(itertools.compress(names, counts))
        if faults:
            run.not_finite.add(bundle)

    def _finish(self, run: Run, action: Action) -> None:
        bundle, whole = action.index, self._read(run, action, Role.ACCUMULATOR)
        total = None if whole is None else self.shards.part(bundle, whole)
        rounded = self._tensor(run, action.writes[0])
        run.squares[bundle] = run.sums.finish(bundle, self.shards.states[bundle].layout, total, rounded)

    def _restore(self, run: Run, action: Action) -> None:
        if action.writes[0].role is not Role.ACCUMULATOR:
            self._copy(run, action)
            return
        whole = self._tensor(run, action.writes[0])
        shard = self.shards.part(action.index, whole)
        if len(shard) < len(whole):  # each rank brings its own shard back, and the scatter adds them up
            whole.zero_()
        shard.copy_(self._tensor(run, action.reads[0]), non_blocking=True)

    def _offload(self, run: Run, action: Action) -> None:
        if action.writes[0].role is Role.STORED_ACCUMULATOR:
            shard = self.shards.part(action.index, self._tensor(run, action.reads[0]))
            self._tensor(run, action.writes[0]).copy_(shard, non_blocking=True)
            return
        self._copy(run, action)
        if action.writes[0].role is Role.STAGED_GRADIENT:
            self.memory.squares[action.index].copy_(run.squares[action.index], non_blocking=True)

    def _copy(self, run: Run, action: Action) -> None:
        self._tensor(run, action.writes[0]).copy_(self._tensor(run, action.reads[0]), non_blocking=True)

    def _send_or_receive(self, run: Run, action: Action) -> None:
        assert isinstance(action.lane, Channel)
        self.links.carry(action.lane, self._tensor(run, (action.reads + action.writes)[0]))

    _HANDLERS: ClassVar[Mapping[Kind, Callable[["Executor", Run, Action], None]]] = {
        Kind.UPDATE: _update,
        Kind.MOMENTS: _update,
        Kind.RELAY: _relay,
        Kind.PREVIEW: _preview,
        Kind.EARLY_UPDATE: _early_update,
        Kind.READ: _read_from_disk,
        Kind.FETCH: _fetch,
        Kind.GATHER: _gather,
        Kind.ACQUIRE: _acquire,
        Kind.DECODE: _decode,
        Kind.RELEASE: _release,
        Kind.FORWARD: _forward,
        Kind.LOSS: _loss,
        Kind.BACKWARD: _backward,
        Kind.BACKWARD_INPUT: _backward,
        Kind.SUM: _sum,
        Kind.SCATTER: _scatter,
        Kind.FINISH: _finish,
        Kind.OFFLOAD: _offload,
        Kind.RESTORE: _restore,
        Kind.SEND: _send_or_receive,
        Kind.RECEIVE: _send_or_receive,
    }

    def _seeded_feed(self, run: Run, action: Action) -> Feed:
        """Seeds dropout and returns the action's feed. The seed is the same in a recomputation, and in any layout."""
        assert action.micro_batch is not None
        seed_all(
            self.world.device, seed_from(run.seed, action.index, self._global_micro_batch(run, action.micro_batch))
        )
        return run.feeds[action.micro_batch]

    def _global_micro_batch(self, run: Run, micro_batch: int) -> int:
        """Returns a micro-batch's index among those of all rounds and all replicas."""
        return (run.start + micro_batch) * self.world.replicas + self.world.replica

    def _parameters(self, bundle: int) -> dict[str, Tensor]:
        return {name: self.chain.parameters[name] for name in self.chain.bundles[bundle].layout.names}

    def _read(self, run: Run, action: Action, role: Role) -> Tensor | None:
        """Returns the tensor of the action's first input with this role, if it has one."""
        return next((self._tensor(run, buffer) for buffer in action.reads if buffer.role is role), None)

    def _tensor(self, run: Run, buffer: Buffer) -> Tensor:
        if buffer.micro_batch is None:
            return self.memory.flat(run.program, buffer)
        return self.memory.hidden(run.program, buffer, run.feeds[buffer.micro_batch])
