"""Holds a conversation with a loaded model, and gives each reply piece by piece."""

import logging
from collections.abc import Iterator

import torch
import transformers
from torch import Tensor

from framework.data.chat.messages import Message
from framework.engine.engine import Engine
from framework.engine.forward.generation import Continuation, most_likely
from framework.errors import HeadraceError, require
from framework.job.talking.opening import ChatModel
from framework.sizes import format_size

log = logging.getLogger(__name__)

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class UnusableMessage(HeadraceError):
    """A message that the model cannot be given. The conversation is as it was, and may go on."""


class Conversation:
    """The messages so far, and their cache. A model without a chat template continues each message on its own."""

    def __init__(self, model: ChatModel, system: str | None, most: int, temperature: float) -> None:
        """A reply has at most `most` tokens. At a temperature of 0, each is the most likely one."""
        require(
            system is None or model.prompter.as_chat,
            "--system needs a chat template, but this model has none, and only continues text",
        )
        self._model = model
        self._most = most
        self._temperature = temperature
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        self.was_cut = False  # whether the last reply ended before a stop token
        self._last: Continuation | None = None
        self._noise = torch.Generator()
        self._noise.seed()
        if system is not None:
            self._prompt([{"role": "user", "content": "Hello"}])  # some templates refuse a system prompt

    def reply(self, engine: Engine, message: str) -> Iterator[str]:
        """Yields the text of the reply to a message, as it is generated."""
        generator, prompter = self._model.generator, self._model.prompter
        turns, prompt = self._prompt([*self._turns, {"role": "user", "content": message}])
        most = min(self._most, generator.longest - len(prompt)) if generator.longest else self._most
        choose = self._drawn if self._temperature else most_likely
        self._last = last = generator.start(prompt, _cache_bytes(engine), self._last)
        shown = text = ""
        try:
            for _ in generator.generate(engine, [last], most, prompter.stop_tokens, choose):
                text = prompter.text(prompt, last.tokens[len(prompt) :])
                if text.startswith(shown) and not text.endswith(_UNFINISHED):
                    yield text.removeprefix(shown)
                    shown = text
        except HeadraceError as error:
            if not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            raise HeadraceError(
                f"At {len(last.tokens):,} tokens, the conversation needs more GPU memory than the budget of "
                f"{format_size(engine.planned.rooms[0].budget or 0)}. Raise swap.gpu_memory, or give model.quantize."
            ) from error
        yield text[len(shown) :]
        self._turns = [*turns, {"role": "assistant", "content": text}] if prompter.as_chat else []
        self.was_cut = not prompter.has_stopped(last.tokens[len(prompt) :])

    def _prompt(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """Returns the newest turns that leave the reply room, and their tokens."""
        longest = self._model.generator.longest
        for first in range(0, len(turns), 2):
            try:
                tokens = self._model.prompter.tokens([*self._opening, *turns[first:]])
            except HeadraceError as error:
                raise UnusableMessage(f"The message cannot be used: {error}") from error
            if longest is None or len(tokens) + min(self._most, longest // 4) <= longest:
                break
        if longest is not None and len(tokens) >= longest:
            raise UnusableMessage(f"The message makes {len(tokens):,} tokens, but this model takes {longest:,} in all")
        if first:
            log.warning("The model takes %s tokens in all, so the oldest turns are forgotten.", f"{longest:,}")
        return turns[first:], tokens

    def _drawn(self, logits: Tensor) -> int:
        """Draws a token, among those that the `top_k` and `top_p` of the model's generation config allow."""
        config = self._model.prompter.generation_config
        scores = ((logits.double() - logits.max()) / self._temperature)[None]
        if config.top_k:
            scores = transformers.TopKLogitsWarper(config.top_k)(None, scores)
        if config.top_p:
            scores = transformers.TopPLogitsWarper(config.top_p)(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._noise))


def _cache_bytes(engine: Engine) -> int:
    """Returns half of the budget that the plan leaves. The rest is for attention, and for gaps as the cache grows."""
    budget = engine.planned.rooms[0].budget or 0
    return max(budget - engine.planned.device_bytes(0), 0) // 2
