"""Checks each step of a user's loop, in which anything may have changed since the Trainer opened.

A refusal comes before the update and on all ranks, so the Trainer stays usable and nothing is lost.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from framework.distributed.causes import Refusal
from framework.engine.engine import Engine
from framework.errors import HeadraceError, require, warn_once
from framework.model.module import ModuleBatch
from framework.model.tokens import TokenChain
from framework.model.tracing.custom import custom_code
from framework.model.tracing.replay import Effects
from framework.ops.torch_private import subclasses_disabled
from framework.optim.hooks import StepHooks
from framework.trainer.borrowing.access import Access, StepGradients
from framework.trainer.borrowing.borrowed_model import BorrowedModel, require_no_gradient_hooks
from framework.trainer.checks.own_loss import Onlookers, changed_since_opening, loss_functions, why_not_usual
from framework.trainer.checks.trials import require_usable_hooks
from framework.trainer.opening import Opened

_MOST_TRIALS = 16  # after opening. A loss whose graph follows its data must not cost one at every step


class Supervisor:
    """Runs the checks around each step and evaluation, and the hooks of the user's optimizers.

    The Trainer calls `before_step`. The engine then calls `review`, `before_update` and `updating`, in that order.
    """

    def __init__(self, engine: Engine, borrowed: BorrowedModel, access: Access, opened: Opened) -> None:
        assert engine.given is not None
        self._engine = engine
        self._given = engine.given
        self._borrowed = borrowed
        self._access = access
        self._chain = engine.chain
        self._splitting = opened.splitting
        self._hooks = StepHooks(engine.given.optimizers)
        self._known = set(opened.known)  # the graphs of the loss and the changed state that trials have covered
        self._trials = 0
        self._rows: ModuleBatch | None = None  # of the step that is running
        self._gradients = StepGradients(set(), 1.0)
        self._block_code = self._code_in_blocks()
        self._loss_functions = loss_functions(borrowed.model)
        self._code_is_new = False
        self._onlookers: Onlookers | None = None

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for a step or an evaluation, in which new hooks that change values get it refused."""
        return self._onlookers.watched(self._chain.refuse) if self._onlookers else contextlib.nullcontext()

    def before_run(self) -> None:
        """Checks any hooks or code that have changed since the last step or evaluation. It needs no other rank."""
        self._code_is_new |= self._access.tree.code_may_have_changed()
        self._code_is_new |= any(owner.loss_function is not own for owner, own in self._loss_functions)
        if self._code_is_new:
            self._follow_code()
            self._code_is_new = False
        self._chain.replay.take_effects()

    def before_step(self, rows: ModuleBatch, batches: Sequence[Any]) -> None:
        """Refuses a step if the batch, the optimizers or the model no longer fit the plan, or the ranks disagree."""
        engine, self._rows = self._engine, rows
        with engine.world.together():
            engine.require_planned(batches)
            self._given.require_unchanged()
            self.before_run()
            if len(batches) > 1:
                self._splitting.require_statistics_as_planned(rows.size)
            with subclasses_disabled():  # the guards would only slow these loops
                require_no_gradient_hooks(self._borrowed.parameters)
                self._chain.paused = self._paused()
        engine.world.require_same(
            (self._given.rates(), sorted(self._chain.paused)),
            "The ranks' learning rates differ, or their frozen parameters. Step the scheduler, and freeze, on all.",
        )

    def review(self) -> None:
        """Checks a step after its backward pass. If the loss or the model did something new, the trials run again."""
        split = self._engine.settings.limits.micro_batches > 1
        effects = self.review_run(split)
        new = (effects.graphs | effects.written) - self._known
        if new and (split or self._engine.world.size > 1) and self._trials < _MOST_TRIALS:
            assert self._rows is not None
            with self._engine.world.together():
                self._splitting.require_still_possible(self._rows)
            self._trials += 1
            self._known |= new
        self._advance_counters(effects)

    def after_evaluation(self, split: bool) -> None:
        """Refuses an evaluation that went wrong on any rank, and otherwise advances the model's own counters."""
        self._advance_counters(self.review_run(split))

    def review_run(self, split: bool) -> Effects:
        """Refuses what went wrong on any rank, and returns the effects of all."""
        world, merged = self._engine.world, Effects()
        own = vars(self._chain.replay.take_effects())
        for rank, effects in enumerate(Effects(**fields) for fields in world.gather(own)):
            if effects.refusals:
                raise Refusal(effects.refusals[0], rank)
            merged.written |= effects.written
            merged.by_blocks |= effects.by_blocks
            merged.read |= effects.read
            merged.counters |= effects.counters
            merged.graphs |= effects.graphs
        if (split or world.size > 1) and (stale := sorted(merged.read & merged.by_blocks)):
            raise Refusal(
                f"{stale[0]} is set by a block and read outside it, where it would be another micro-batch's or "
                "rank's. Pass it on within the hidden state.",
                0,
            )
        return merged

    def before_update(self, names: set[str], clip: float) -> None:
        """Runs the optimizers' pre-step hooks. `names` are the parameters with a gradient, and `clip` its factor."""
        if self._engine.world.size > 1 and (self._hooks.any_before or self._hooks.any_after):
            names.update(*self._engine.world.gather(names))  # a rank knows only of its own layers' gradients
        self._gradients = StepGradients(names, clip)
        if self._hooks.any_before:
            with self._access.for_hooks(self._gradients, before_update=True), self._engine.world.together():
                self._hooks.run_before()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Lets the user's optimizers step inside the `with`, without their hooks. Then runs the post-step hooks."""
        with contextlib.ExitStack() as stack:
            if self._given.unfused:
                stack.enter_context(self._access.unguarded())
                stack.enter_context(self._hooks.silenced())
            yield
        if self._hooks.any_after:
            with self._access.for_hooks(self._gradients, before_update=False), self._engine.world.together():
                self._hooks.run_after()

    def _advance_counters(self, effects: Effects) -> None:
        counters = self._chain.replay.counters
        for label, saved in counters.values():
            if label in effects.counters:
                replace(saved, value=effects.counters[label]).restore()

    def _paused(self) -> frozenset[str]:
        """Returns the parameters that were trainable when the Trainer opened, and are frozen now."""
        paused = set()
        for name, planned in self._chain.parameters.items():
            wanted = self._borrowed.parameters[name].requires_grad and name in self._given.names
            if wanted and not planned.requires_grad:
                raise HeadraceError(
                    f"requires_grad has changed: {name} was frozen when the Trainer was made, and has no optimizer "
                    "state. Make the Trainer while it is trainable, and then freeze it for as long as you like."
                )
            if planned.requires_grad and not wanted:
                paused.add(name)
        return frozenset(paused)

    def _follow_code(self) -> None:
        """Checks the model's hooks and `forward` methods after a change, and watches the state that they can reach."""
        chain = self._chain
        require_usable_hooks(chain.model, chain.structure.blocks)
        if isinstance(chain, TokenChain):
            self._onlookers = Onlookers(chain.model, chain.structure.blocks)
            if reason := why_not_usual(chain.model, chain.structure.blocks, harmless=self._onlookers.hooks):
                raise HeadraceError(changed_since_opening(reason))
            if self._onlookers.hooks:
                warn_once(
                    "A new hook outside the blocks sees chunks of tokens, and not the batch. For it to see the "
                    "batch, register it before you make the Trainer."
                )
        require(
            not chain.compiled or self._code_in_blocks() == self._block_code,
            "A hook or a `forward` has changed in a block since it was compiled. Make that change before you make "
            "the Trainer, or give compile=False.",
        )
        self._loss_functions = loss_functions(chain.model)
        self._splitting.watch()

    def _code_in_blocks(self) -> list[object]:
        return [custom_code(module) for block in self._chain.blocks for module in block.modules()]
