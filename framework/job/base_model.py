"""Opens a job's model and tokenizer, with the tokens that its keys, its chat template and its first adapter add.

`open_chain` then adds its adapters, and divides it into layers.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework.console import waiting_for
from framework.data.chat.template_choice import lender_of
from framework.errors import require, warn_once
from framework.job.config import Config
from framework.model.batch import MicroBatch
from framework.model.config import ModelConfig
from framework.model.hf.classifier import head_names
from framework.model.hf.origin import Origin
from framework.model.hf.source import lasting_name, open_model
from framework.model.hf.vocabulary.added_tokens import AddedTokens, add_tokens, as_key, marks_in_template, token_id
from framework.model.hf.vocabulary.tokenizer import Tokenizer, has_tokenizer
from framework.model.hf.vocabulary.untrained_tokens import untrained_in
from framework.model.images.vision import Vision
from framework.model.tensors import named_tensors
from framework.model.tokens import TokenChain
from framework.model.transforms.adapters.parts import choose_parts
from framework.model.transforms.adapters.saved import SavedAdapter
from framework.model.transforms.adapters.token_rows import token_tables, untied_tables
from framework.model.transforms.freezing import freeze, matches
from framework.model.transforms.isolation import require_causal
from framework.model.transforms.kernels import chain_with_kernels, plain_chain
from framework.model.transforms.lora import Adapter, base_name
from framework.plan.plugins.plugin import plugin_of

log = logging.getLogger(__name__)

ADD_TOKENS = "model.add_tokens"  # in the identity of a run that has any
_MOST_PADDING = 1024  # rows that a table may have past its tokenizer's last token
_TAKE_IMAGES = ("sft", "dpo", "orpo", "simpo")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class BaseModel:
    """A job's model without weights or adapters, and its tokenizer."""

    config: Config  # with what the template and the first adapter decide filled in
    model: Any
    dtype: torch.dtype
    tokenizer: Tokenizer
    tokens: AddedTokens
    saved: SavedAdapter | None

    def with_labels(self, labels: Sequence[str]) -> "BaseModel":
        """Returns the same model as a classifier with these labels."""
        config = _grown(self.config.model, self.model.config) if self.tokens.stored_rows else self.config.model
        return replace(self, model=open_model(config, self.dtype, labels))

    def origin(self, device: torch.device, vision: Vision | None = None) -> Origin:
        """Adds the job's adapters, if it has any."""
        model, lora, seed = self.config.model, self.config.lora, self.config.train.seed
        adapter = None
        if lora.rank:
            parts = choose_parts(self.model, lora, self.tokens.trained, self.saved, vision, model.train_vision)
            adapter = Adapter(self.model, lora, lasting_name(model.path), seed, parts, self.saved, model.revision)
            if model.config:
                log.info("peft knows nothing of model.config, so load adapter/ on a base that has the same changes.")
        return Origin(model, self.model, adapter, seed, device, self.tokens)


def open_base(
    config: Config, dtype: torch.dtype, labels: Sequence[str] | None = None, began: Mapping[str, Any] | None = None
) -> BaseModel:
    """Opens the model on the meta device, with a row for each token. `labels` are as for `open_model`.

    `began` is the identity of the run in the output folder, which is empty if there is none. A run that began without
    its template's tokens goes on so. Without `began` no weights are read, so untrained tokens are not looked for.
    """
    if config.model.revision and os.path.isdir(str(config.model.path)):
        warn_once(f"model.revision has no effect, since {config.model.path} is a folder.")
    saved = SavedAdapter.open(config.lora.adapter) if config.lora.adapter else None
    config = _going_on_from(saved, config) if saved else config
    reopen = functools.partial(open_model, dtype=dtype, labels=labels)
    model, tokenizer = reopen(config.model), Tokenizer(config.model)
    lender = lender_of(config.data.chat_template) if config.data.chat_template else None
    marks = marks_in_template(lender) if lender is not None else []
    if marks and (not began or ADD_TOKENS in began):
        needed = _needed(config, model, tokenizer(), lender, may_read=began is not None)
        config = replace(config, model=replace(config.model, add_tokens=[*config.model.add_tokens, *needed]))
    named, new, rows = [], [], 0
    if config.model.add_tokens:
        loaded = tokenizer.if_any()
        require(loaded is not None, f"model.add_tokens needs a tokenizer, but {config.model.path} has none")
        known = set(loaded.get_vocab().values())
        named = add_tokens(loaded, config.model.add_tokens, marks)
        new = sorted(set(named) - known)
        if max(named) >= _rows(model):
            rows = max(len(loaded), max(named) + 1)  # as peft grows a base for an adapter's tokenizer
    if saved:
        rows = max(rows, _rows_for(saved, model, tokenizer))
    model, tokens = _with_rows(config.model, model, reopen, named, new, rows)
    return BaseModel(config, model, dtype, tokenizer, tokens, saved)


@waiting_for("Trying the model's layers")
def open_chain(opened: BaseModel, device: torch.device, example: MicroBatch | None = None) -> tuple[Origin, TokenChain]:
    """Adds adapters to the model, freezes what is asked, and divides it into layers.

    For data with images, `example` is one short row with one image.
    """
    config, train, base = opened.config, opened.config.train, opened.model
    vision = _vision_of(opened, example)
    origin = opened.origin(device, vision)
    if vision and not origin.adapter:
        for name in vision.parameters - vision.trained(config.model.train_vision):
            base.get_parameter(name).requires_grad_(False)
    freeze(origin.model, train.freeze)
    for name in head_names(base):
        require(
            origin.model.get_parameter(name).requires_grad, f"train.freeze names {name}, but a score head must train"
        )
    if not config.model.kernels:
        log.info("With model.kernels=false only the model's own code runs, which may take more time and memory.")
    make_chain = chain_with_kernels if config.model.kernels else plain_chain
    chain = make_chain(origin.model, device, bool(train.compile), origin.router_loss(), vision)
    require_causal(chain)
    if origin.adapter:
        origin.adapter.keep_to(chain.structure.users, chain.head)
    chain.pack(origin.encodings)
    if config.optimizer.is_muon:
        chain.use_muon()
    total = base.num_parameters()
    trained = sum(weight.numel() for weight in chain.parameters.values() if weight.requires_grad)
    require(trained, "train.freeze leaves no parameter to train")
    part = "" if trained == total else f", {trained:,} to train"
    log.info("%s: %s parameters%s, in %s", type(base).__name__, f"{total:,}", part, train.precision)
    if vision:
        _describe(vision, chain)
    return origin, chain


def _vision_of(opened: BaseModel, example: MicroBatch | None) -> Vision | None:
    """Finds the model's parts for images if the data has any, and refuses the keys that do not suit that data."""
    config = opened.config
    if example is None:
        for key, value in (("model.train_vision", config.model.train_vision), ("lora.vision", config.lora.vision)):
            require(not value, f"{key} trains the parts that read images, but the data has none. Leave it out.")
        return None
    name = config.objective.name
    require(
        name in _TAKE_IMAGES and not plugin_of(config.objective),
        f"The data has images, which objective={name} does not take. Those that do are {', '.join(_TAKE_IMAGES)}.",
    )
    require(
        not config.objective.reference,
        "The data has images, which objective.reference does not take. Without it, the reference is the first model.",
    )
    return Vision.of(opened.model, example)


def _describe(vision: Vision, chain: TokenChain) -> None:
    """Says how large the tower and the projector are, and how they train."""
    trained = set(chain.trained_by(0))
    adapted = {name.partition(".lora_")[0] + ".weight" for name in trained if ".lora_" in name}
    sizes = {base_name(name): weight.numel() for name, weight in chain.parameters.items()}
    told = []
    for part, names in (("vision tower", vision.tower), ("projector", vision.projector)):
        how = "has adapters" if names & adapted else "trains" if names & trained else "is frozen"
        told += [f"the {part} ({sum(sizes.get(name, 0) for name in names):,} parameters) {how}"] * bool(names)
    hint = "" if vision.parameters & (trained | adapted) else " model.train_vision or lora.vision would train them."
    log.info("For images, %s.%s", ", and ".join(told), hint)
    if chain.takes_one_row:
        log.info("Each micro-batch has one row, since in this model a row is changed by the others' number of images.")


def _going_on_from(saved: SavedAdapter, config: Config) -> Config:
    """Fills in the adapter's settings, and its tokenizer, which has its tokens and its chat template."""
    model, lora = config.model, saved.filled(config.lora)
    require(model.pretrained, "lora.adapter needs the pretrained model that it was trained on, as model.path")
    its_base = saved.settings.get("base_model_name_or_path")
    if its_base and os.path.basename(str(its_base).rstrip("/")) != os.path.basename(os.path.abspath(str(model.path))):
        warn_once(f"The adapter in {saved.path} was trained on {its_base}, but model.path is {model.path}.")
    if (dropout := saved.settings.get("lora_dropout") or 0) != lora.dropout:
        log.info(
            "The adapter was trained with a dropout of %s, and goes on with lora.dropout=%g.", dropout, lora.dropout
        )
    takes_tokenizer = not model.tokenizer and has_tokenizer(saved.path)
    log.info("Going on from the adapter %sin %s", "and the tokenizer " * takes_tokenizer, saved.path)
    return replace(config, lora=lora, model=replace(model, tokenizer=saved.path) if takes_tokenizer else model)


def _needed(config: Config, model: Any, tokenizer: Any, lender: Any, may_read: bool) -> list[str]:
    """Returns the borrowed template's tokens that the tokenizer lacks, or whose rows LoRA would leave untrained."""
    weights = [f"{path}.weight" for path in token_tables(model)]
    if any(matches(pattern, name) for pattern in config.train.freeze for name in weights):
        return []  # their rows could not train
    marks = marks_in_template(lender)
    ids = {mark: token_id(tokenizer, mark) for mark in marks if mark not in config.model.add_tokens}
    lacking = [mark for mark, token in ids.items() if token is None or token >= _rows(model)]
    present = {mark: token for mark, token in ids.items() if token is not None and mark not in lacking}
    if config.objective.reference or config.objective.teacher:
        lacking = []  # the other model would have no rows for them
    if str(tokenizer.chat_template).endswith(str(lender.chat_template)):  # an export may put a line before it
        lacking = []  # the model has learned this template with those tokens in pieces
    untrained = []
    if present and may_read and config.lora.rank and config.model.pretrained:
        origin = Origin(config.model, model, None, 0, _CPU)
        tables = [untrained_in(origin, name) for name in _table_weights(model)]
        untrained = [mark for mark, token in present.items() if any(table[token] for table in tables)]
    needed = [mark for mark in marks if mark in lacking or mark in untrained]
    if needed:
        causes = ["the tokenizer lacks"] * bool(lacking) + ["the model has never trained"] * bool(untrained)
        log.info(
            "data.chat_template uses tokens that %s, so their rows train, as with %s",
            " or ".join(causes),
            as_key([*config.model.add_tokens, *needed]),
        )
    return needed


def _with_rows(
    config: ModelConfig, model: Any, reopen: Callable[[ModelConfig], Any], named: list[int], new: list[int], rows: int
) -> tuple[Any, AddedTokens]:
    """Builds the model again if its tables have fewer than `rows`. Tokens that are `new` may take spare rows too."""
    had, stored_rows = _rows(model), {}
    spare = [token for token in new if token < had]
    if spare:
        log.info("New tokens take %d of the embedding's spare rows.", len(spare))
    if rows > had:
        before = named_tensors(model)
        model = reopen(_grown(config, model.config, rows - had))
        grown = {name: like.shape for name, like in named_tensors(model).items() if like.shape != before[name].shape}
        require(
            _rows(model) == rows and all(shape[1:] == before[name].shape[1:] for name, shape in grown.items()),
            f"Tokens cannot be added to a {type(model).__name__}, since its vocab_size sets more than its tables' rows",
        )
        stored_rows = {name: len(before[name]) for name in grown if name in model.state_dict()}
        slower = " That is no multiple of 8, so a GPU may run the output layer more slowly." * bool(rows % 8)
        log.info("The embedding grows from %s to %s rows.%s", f"{had:,}", f"{rows:,}", slower)
    trained = sorted({*named, *range(had, rows)}) if named else []
    return model, AddedTokens(trained, dict.fromkeys(_table_weights(model), spare) if spare else {}, stored_rows)


def _grown(config: ModelConfig, values: Any, more: int = 0) -> ModelConfig:
    """Returns the config of a model with `more` tokens than a transformers config has."""
    return replace(config, config=config.config | {"vocab_size": values.get_text_config().vocab_size + more})


def _rows(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def _rows_for(saved: SavedAdapter, model: Any, tokenizer: Tokenizer) -> int:
    """Returns how many rows the tables need for an adapter's tokens, or for its own copies of them."""
    tables = token_tables(model)
    copies = [
        size
        for key, header in saved.headers.items()
        if key.removesuffix(".weight") in tables
        for size in header.shape[:1]
    ]
    rows = max([0, *copies, *(token + 1 for path in tables for token in saved.tokens_of(path))])
    require(
        rows <= _rows(model) or len(tokenizer.if_any() or ()) > max(_rows(model), rows - _MOST_PADDING),
        f"The adapter in {saved.path} is for {rows:,} tokens, which neither the model nor its tokenizer has. Give the "
        "model.path, and the model.tokenizer or model.add_tokens, that it was trained with.",
    )
    return rows


def _table_weights(model: Any) -> list[str]:
    weights = {id(table.weight) for table in untied_tables(model).values()}
    return [name for name, weight in model.named_parameters() if id(weight) in weights]
