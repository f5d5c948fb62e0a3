"""Answers `report.prompts` with the model as it is being trained."""

from dataclasses import dataclass

from framework.console import waiting_for
from framework.data.reading.shapes import PLAIN, TEXT
from framework.engine.engine import Engine
from framework.engine.forward.generation import Generator
from framework.errors import HeadraceError, require
from framework.job.prepare import Prepared
from framework.job.talking.prompts import Prompter

# Of all prompts' caches, on each GPU. Every workspace has more than this to spare, so the plan is as without prompts.
_CACHE_BYTES = 32 << 20


@dataclass(frozen=True)
class Answer:
    """What the model made of one prompt."""

    prompt: str
    text: str
    stopped: bool  # whether it ended at a stop token, and not at `report.max_new_tokens`


class Sampler:
    """Answers a job's prompts greedily. It changes nothing that training depends on."""

    def __init__(self, job: Prepared) -> None:
        """Tokenises the prompts, and refuses those that cannot be answered. It needs no weights, and no other rank."""
        self._prompts = job.config.report.prompts
        self._most = job.config.report.max_new_tokens
        if not self._prompts:
            return
        require(
            not job.config.objective.has_score_head,
            f"report.prompts needs a model that writes text, but objective={job.config.objective.name} trains a score "
            "head. Set report.prompts=[].",
        )
        tokenizer, limits = job.contents.tokenizer, job.batching.limits
        require(tokenizer is not None, "report.prompts are text, but the model has no tokenizer. Give model.tokenizer.")
        shapes = {shape for tally in job.corpus.tallies for shape in tally.shapes}
        as_chat = bool(tokenizer.chat_template and shapes - {TEXT.name, PLAIN.name})
        self._prompter = Prompter(job.origin.base, tokenizer, as_chat, job.corpus.stop_tokens)
        self._generator = Generator(job.chain, limits.rows * limits.length, limits.length)
        self._tokens = [self._checked(index, job.config.data.seq_len) for index in range(len(self._prompts))]

    def answers(self, engine: Engine) -> list[Answer]:
        """Returns an answer for each prompt. Every rank calls this, and gets the same."""
        if not self._prompts:
            return []
        generator, prompter = self._generator, self._prompter
        continuations = [generator.start(tokens, _CACHE_BYTES // len(self._tokens)) for tokens in self._tokens]
        with waiting_for("Answering report.prompts"):
            for _ in generator.generate(engine, continuations, self._most, prompter.stop_tokens):
                pass
        answers = []
        for prompt, tokens, continuation in zip(self._prompts, self._tokens, continuations, strict=True):
            added = continuation.tokens[len(tokens) :]
            answers.append(Answer(prompt, prompter.text(tokens, added), prompter.has_stopped(added)))
        return answers

    def _checked(self, index: int, seq_len: int | None) -> list[int]:
        """Returns a prompt's tokens, or refuses it."""
        prompt, longest = self._prompts[index], self._generator.longest
        named = f"Prompt {index + 1} of report.prompts"
        try:
            tokens = self._prompter.tokens([{"role": "user", "content": prompt}])
        except HeadraceError as error:
            raise HeadraceError(f"{named} cannot be used: {error}") from error
        require(
            len(tokens) <= (seq_len or len(tokens)),
            f"{named} has {len(tokens):,} tokens, but data.seq_len is {seq_len}. Shorten it.",
        )
        require(
            longest is None or len(tokens) + self._most <= longest,
            f"{named} has {len(tokens):,} tokens and report.max_new_tokens is {self._most}, but this model can take "
            f"{longest} in all. Shorten it, or lower report.max_new_tokens.",
        )
        return tokens
