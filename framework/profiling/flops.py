"""A model's useful arithmetic, by the usual convention: its matmuls and causal attention, with no recomputation."""

from dataclasses import dataclass
from typing import Any

from framework.model.tokens import TokenChain


@dataclass(frozen=True)
class Flops:
    """Counts the floating-point operations of a language model's layers."""

    weights: dict[int, float]  # how many of each layer's parameters a token is multiplied by
    attention: dict[int, int]  # the width of each block's attention
    frozen: dict[int, float]  # how many of each layer's `weights` get no gradient

    @staticmethod
    def of(chain: TokenChain) -> "Flops":
        """Reads the counts from the chain's weights and config. Experts count by the share that a token uses."""
        config = chain.model.config.get_text_config()
        # Sizes may differ between blocks, and the config then gives them only block by block.
        per_layer = getattr(config, "per_layer_config", None) or ()
        configs = {layer: per_layer[layer - 1] if layer <= len(per_layer) else config for layer in range(1, chain.head)}
        experts_per_token = getattr(configs[1], "num_experts_per_tok", None)
        weights = dict.fromkeys(range(1, chain.head + 1), 0.0)
        frozen = dict(weights)
        for name, layers in chain.structure.users.items():
            weight = chain.parameters[name]
            share = 1.0
            if weight.ndim == 3 and isinstance(experts_per_token, int) and "expert" in name:
                share = experts_per_token / len(weight)
            for layer in weights.keys() & layers:
                weights[layer] += weight.numel() * share
                frozen[layer] += weight.numel() * share * (not weight.requires_grad)
        return Flops(
            weights, {layer: _attention_width(block_config) for layer, block_config in configs.items()}, frozen
        )

    def forward(self, layer: int, tokens: int, pairs: int) -> float:
        """Returns the operations of one layer's forward pass. `pairs` is the sum of the rows' squared lengths."""
        return 2 * self.weights.get(layer, 0) * tokens + 2 * self.attention.get(layer, 0) * pairs

    def spared(self, layer: int, tokens: int) -> float:
        """Returns the operations that a layer's backward pass leaves out, since frozen weights need no gradient."""
        return 2 * self.frozen[layer] * tokens

    def step(self, tokens: int, pairs: int) -> float:
        """Returns the operations of all layers' forward and backward passes."""
        return sum(3 * self.forward(layer, tokens, pairs) - self.spared(layer, tokens) for layer in self.weights)


def _attention_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None) or 0
    if not heads:
        return 0
    head_dim = getattr(config, "head_dim", None)
    return heads * head_dim if head_dim else getattr(config, "hidden_size", 0)
