"""Finds the model's own outputs, in a pass without gradients."""

from typing import Any

import torch
from torch import Tensor

from framework.errors import HeadraceError
from framework.model.chain import Chain
from framework.model.module import ModuleChain
from framework.model.tokens import TokenChain
from framework.objectives.objective import Finder


class Outputs(Finder):
    """Finds a language model's logits, or the tensor that another module returns."""

    def find(self, chain: Chain, feed: Any, hidden: Tensor) -> Tensor:
        if isinstance(chain, TokenChain):
            chunks = hidden.flatten(0, 1).split(chain.logits_chunk(feed.input_ids.numel(), compiled=False))
            return torch.cat([chain.logits(states).cpu() for states in chunks]).unflatten(0, hidden.shape[:2])
        assert isinstance(chain, ModuleChain)
        outputs: list[Any] = []
        try:
            with chain.observed_by(lambda output, _: outputs.append(getattr(output, "logits", output))):
                chain.mean_loss(feed, hidden)
        except HeadraceError as error:
            chain.refuse(str(error))
            return torch.empty(0)
        if not isinstance(outputs[0], Tensor):
            chain.refuse(f"The model returns a {type(outputs[0]).__name__}, which is no tensor and has no `logits`")
            return torch.empty(0)
        return outputs[0].cpu()
