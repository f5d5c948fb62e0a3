"""Turns a config into a job that is ready to plan: its model as a chain, its data, and its micro-batch size.

It holds no weights, so `headrace plan` can use it to describe a job that this machine could not hold.
"""

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from framework.checkpoint.card import ModelCard
from framework.checkpoint.model_files import Contents, try_model_files
from framework.console import waiting_for
from framework.data.batching.dealing import deal
from framework.data.batching.mixing import Mix
from framework.data.batching.steps import Batching, Dealt
from framework.data.corpus import Corpus, open_corpus, row_limit
from framework.data.images.inputs import ImageInputs
from framework.distributed.world import World
from framework.engine.forward.teacher import StreamedTeacher
from framework.errors import require, warn_once
from framework.job.base_model import BaseModel, open_base, open_chain
from framework.job.config import Config
from framework.job.other_models.frozen import FrozenModel
from framework.job.precision import choose_precision
from framework.job.sizing import Target, batching_as_before, choose_batching, settings_of, tile_if_needed
from framework.model.batch import COMPILED_LENGTH_MULTIPLE
from framework.model.hf.classifier import REWARD_LABELS, labels_of, names_classifier
from framework.model.hf.heads import refuse_other_head
from framework.model.hf.origin import Origin
from framework.model.hf.padding import set_pad_token
from framework.model.hf.source import DTYPES, position_limit, refuse_adapter
from framework.model.hf.vocabulary.stopping import add_stop_tokens, token_ids
from framework.model.hf.vocabulary.untrained_tokens import warn_of_untrained_tokens
from framework.model.images.processing import Processor, reads_images
from framework.model.tokens import TokenChain
from framework.model.transforms.fp8 import require_fp8, use_fp8
from framework.model.transforms.isolation import avoid_masks, isolate_documents
from framework.objectives.choice import objective_of
from framework.objectives.config import CLASSES, VERDICTS
from framework.objectives.objective import Objective
from framework.plan.arrangement import Arrangement
from framework.plan.plugins.plugin import plugin_of
from framework.plan.schedules import AUTO, SCHEDULES
from framework.profiling.settings import Settings

log = logging.getLogger(__name__)

_CHECKED_ROWS = 100_000  # at most, for tokens that cannot be learned


@dataclass(frozen=True)
class Prepared:
    """A job with its model and data open, and every setting decided."""

    config: Config  # with its open values filled in
    chain: TokenChain
    objective: Objective
    origin: Origin
    contents: Contents  # of the export
    corpus: Corpus
    rows: Dealt | Mix  # what train.batch_size counts: the corpus's rows, their groups, or packed rows
    held_out: Dealt
    held_out_by_source: dict[str, Dealt]  # the same rows, under names that suit the keys of metrics
    batching: Batching
    arrangement: Arrangement | None  # of the run that this one resumes
    other_model: FrozenModel | None = None  # that `objective.reference` or `objective.teacher` names
    teacher: StreamedTeacher | None = None

    @property
    def settings(self) -> Settings:
        """What the engine needs to know of the job to plan it."""
        settings = settings_of(self.config, self.batching)
        return replace(settings, earlier=self.arrangement, shares_disk=self.other_model is not None)

    @property
    def reference_is_base(self) -> bool:
        """Whether a reference is this model with its adapters off. Any other runs once, before training."""
        return bool(self.origin.adapter and self.origin.adapter.can_switch_off and not self.other_model)

    @property
    def has_open_layout(self) -> bool:
        """Whether `parallel.data` or `schedule` is still `auto`, so that the job is not arranged yet."""
        return _is_open(self.config)

    def load_teacher(self, world: World, stack: contextlib.ExitStack) -> Settings:
        """Loads the teacher, if there is one, until `stack` closes. Returns the settings that leave room for it."""
        if not self.teacher or not self.other_model:
            return self.settings
        weights = self.other_model.origin.weights()
        return stack.enter_context(self.teacher.loaded(weights, self.chain, world, self.settings))

    @property
    def teacher_device_bytes(self) -> int:
        """An estimate of what the teacher, if there is one, holds of each GPU."""
        tokens = self.batching.rows * self.batching.length // self.config.parallel.replicas
        return self.teacher.device_bytes(tokens) if self.teacher else 0

    def budget_beside_teacher(self, budget: int | None) -> int | None:
        """Returns the device memory that is left for the student."""
        return budget and max(budget - self.teacher_device_bytes, 1)


def prepare(
    config: Config,
    target: Target,
    earlier: Mapping[str, Any] | None = None,
    may_pack: bool = True,
    began: Mapping[str, Any] | None = None,
    may_stay_open: bool = False,
) -> Prepared:
    """Opens the model and the data, and fills in the settings that the config leaves open.

    `earlier` is the layout in the checkpoint of a run that is resumed. Its micro-batch size and arrangement are kept if
    they can be, so that the results are the same. A run that began unpacked does not have `may_pack`. `began` is
    the identity of the run in the output folder, as for `open_base`.

    A layout of `auto` is the resumed run's, or else the default. With `may_stay_open`, a real choice is left to
    `layout.py` instead.
    """
    if _is_open(config) and earlier and earlier["ranks"] == target.ranks:
        schedule = earlier["schedule"]["name"]
        config = with_layout(config, earlier["replicas"], schedule if schedule in SCHEDULES else "looped")
        log.info("As in the checkpoint, parallel.data=%s schedule=%s", config.parallel.data, config.schedule.name)
    elif target.ranks == 1 or not may_stay_open:
        config = with_layout(config, 1, "looped")
    train, data = config.train, config.data
    precision = choose_precision(config, target.on_gpu, target.without_bf16, (began or {}).get("train.precision"))
    compiled = target.on_gpu if train.compile is None else train.compile
    train = replace(train, precision=precision, compile=compiled)
    stochastic = config.optimizer.form.stochastic
    require(precision != "fp32" or not stochastic, "optimizer.weights=stochastic needs train.precision=bf16 or fp8")
    if precision == "fp8":
        require_fp8(target.device)
    base = _open_base(replace(config, train=train), began, resumed=earlier is not None)
    config, model, tokenizer = base.config, base.model, base.tokenizer
    # A language model is tried before the data is read, which may take long. A score head depends on the data,
    # and so does whether a vision tower runs.
    opened = None if config.objective.has_score_head or reads_images(model) else open_chain(base, target.device)

    seq_len = row_limit(data, model)
    data = replace(data, seq_len=seq_len)
    with waiting_for("Reading the data"):
        corpus = corpus_for(base)
    images = ImageInputs(corpus.processor, tokenizer()) if corpus.processor else None
    example = images.example() if images else None
    if not config.objective.has_score_head:
        origin, chain = opened or open_chain(base, target.device, example)
        exported_tokenizer = tokenizer.for_export()
        _add_stop_tokens(origin, exported_tokenizer, corpus.stop_tokens)
    else:
        base, corpus = _classifier_for(base, corpus)
        model = base.model
        exported_tokenizer = set_pad_token(model, tokenizer.for_export(), _last_tokens(corpus))
        origin, chain = open_chain(base, target.device, example)
    # With no data, rows are taken to be as long as they may be.
    longest = max(int(rows.lengths.max(initial=0)) for rows in (corpus.train, corpus.held_out)) or seq_len
    _check_positions(model, longest)
    if config.objective.rows == VERDICTS:  # KTO also joins one row's prompt to another's reply
        longest = min(2 * longest, seq_len, max(position_limit(model) or seq_len, longest))
    multiple = COMPILED_LENGTH_MULTIPLE if train.compile else 1
    shape = Batching(train.batch_size, 1, longest, multiple, group_size=corpus.train.group_size)
    if data.pack and not may_pack:
        log.warning("This run began without packing, so it goes on that way.")
    packs = data.pack and may_pack and isolate_documents(chain, config.model.kernels)
    dealt = deal(corpus, shape, seq_len if packs else None, train.seed if data.shuffle else None, images)
    shape = dealt.shape
    if not packs and target.device.type == "cuda" and config.model.kernels:
        avoid_masks(chain, longest)
    other = FrozenModel.open(config, chain, shape, exported_tokenizer)
    teacher = StreamedTeacher(other.chain) if other and config.objective.teacher else None
    config = replace(config, data=data, train=train)

    untrained = functools.partial(origin.untrained, list(chain.parameters))
    files = corpus.processor.files if corpus.processor else origin.files
    contents = Contents(model, exported_tokenizer, origin.adapter, untrained, files, corpus.stop_tokens)
    contents = replace(contents, card=ModelCard.of_job(config))
    try_model_files(contents)
    objective = objective_of(config.objective, chain.compiled, teacher)
    data_parts = corpus, dealt.rows, dealt.held_out, dealt.held_out_by_source, shape
    job = Prepared(config, chain, objective, origin, contents, *data_parts, None, other, teacher)
    return job if job.has_open_layout else arranged(job, target, earlier)


def corpus_for(base: BaseModel) -> Corpus:
    """Reads and tokenises a job's data for its model."""
    config, model = base.config, base.model

    def processor() -> Processor:
        return Processor(config.model, model, base.tokenizer(), config.data.processor)

    sizes = model.get_input_embeddings().weight.shape[0], row_limit(config.data, model)
    return open_corpus(
        config.data, base.tokenizer, *sizes, config.objective.rows, processor if reads_images(model) else None
    )


def arranged(job: Prepared, target: Target, earlier: Mapping[str, Any] | None = None) -> Prepared:
    """Decides what depends on the layout: the MLPs' tiles, the micro-batch size, and a resumed run's arrangement."""
    config, chain, shape = job.config, job.chain, job.batching
    target = replace(target, budget=job.budget_beside_teacher(target.budget))
    tile_if_needed(config, chain, shape, target)
    if config.train.precision == "fp8":
        chain.casts = use_fp8(chain.blocks, target.on_gpu, chain.compiled)
    batching = batching_as_before(config, chain, shape, target, earlier)
    arrangement = Arrangement.from_json(earlier) if batching and earlier else None
    batching = batching or choose_batching(config, chain, shape, target)
    config = replace(config, train=replace(config.train, micro_batch_size=batching.micro_batch_size))
    contents = replace(job.contents, card=ModelCard.of_job(config))
    return replace(job, config=config, contents=contents, batching=batching, arrangement=arrangement)


def batching_for(job: Prepared, target: Target) -> Batching:
    """Returns the batching that `arranged` should come to, without changing the model."""
    target = replace(target, budget=job.budget_beside_teacher(target.budget))
    return choose_batching(job.config, job.chain, job.batching, target)


def with_layout(config: Config, replicas: int, schedule: str) -> Config:
    """Returns the config with these values in place of those that are `auto`."""
    if config.parallel.data == AUTO:
        config = replace(config, parallel=replace(config.parallel, data=replicas))
    if has_open_schedule(config):
        config = replace(config, schedule=replace(config.schedule, name=schedule))
    return config


def has_open_schedule(config: Config) -> bool:
    """Whether the schedule is still to be chosen. A user's own is not, even if it is called `auto`."""
    return config.schedule.name == AUTO and not plugin_of(config.schedule)


def _is_open(config: Config) -> bool:
    return config.parallel.data == AUTO or has_open_schedule(config)


@waiting_for("Opening the model")
def _open_base(config: Config, began: Mapping[str, Any] | None, resumed: bool) -> BaseModel:
    """Builds the model without its weights. A classifier has the labels of its own config for now."""
    labels: list[str] | None = [] if config.objective.has_score_head else None
    base = open_base(config, DTYPES[config.train.precision or ""], labels, began)
    if config.model.path and config.model.pretrained and not resumed:  # a run goes on from what it began with
        refuse_adapter(config.model.path, config.model.revision)
        refuse_other_head(base.model)
    return base


def _classifier_for(base: BaseModel, corpus: Corpus) -> tuple[BaseModel, Corpus]:
    """Builds the classifier for the data's classes. Returns it, and the corpus with its classes in the head's order."""
    base = base.with_labels(_classes_for(base, corpus) if base.config.objective.rows == CLASSES else REWARD_LABELS)
    names = labels_of(base.model.config)
    if corpus.classes and set(corpus.classes) <= set(names):
        numbers = [names.index(name) for name in corpus.classes]
        train, held_out = (rows.relabelled(numbers) for rows in (corpus.train, corpus.held_out))
        corpus = replace(corpus, train=train, held_out=held_out, classes=tuple(names))
    return base, replace(corpus, stop_tokens=())  # it gives no tokens


def _classes_for(base: BaseModel, corpus: Corpus) -> Sequence[str]:
    """Returns the data's classes. Rows that are only evaluated need not have all those of a trained head."""
    config, own = base.model.config, labels_of(base.model.config)
    if not len(corpus.train) and names_classifier(config.architectures) and {*corpus.classes} < {*own}:
        return own
    require(len(corpus.classes) != 1, "All rows of data.eval have one class, but a new head needs two or more")
    return corpus.classes


def _last_tokens(corpus: Corpus) -> set[int]:
    return {int(row.input_ids[-1]) for rows in (corpus.train, corpus.held_out) for row in rows if len(row.input_ids)}


def check_targets(job: Prepared) -> None:
    """Warns of target tokens that cannot be learned. It reads a part of the weights, so one rank does it for all."""
    if job.config.objective.has_score_head:  # such a model gives no tokens
        return
    rows = job.corpus.train
    spread = rows[:: rows.group_size * (len(rows) // rows.group_size // _CHECKED_ROWS + 1)]  # of pairs, the chosen
    labels = (row.labels[1:] for row in spread)
    warn_of_untrained_tokens(job.origin, labels, job.corpus.stop_tokens, job.contents.tokenizer)


def _add_stop_tokens(origin: Origin, tokenizer: Any, learned: Sequence[int]) -> None:
    model = origin.base
    known = token_ids(model.generation_config.eos_token_id) if model.can_generate() else learned
    add_stop_tokens(model, tokenizer, learned)
    if origin.adapter and not set(learned) <= set(known):
        log.info(
            "Replies end with a token at which the base model does not stop. peft and servers take stop tokens from "
            "the base, so with adapter/ give them its generation_config.json. model/ needs nothing."
        )


def _check_positions(model: Any, length: int) -> None:
    """Refuses rows that are longer than the model's table of positions. With rotary positions it only warns."""
    positions = position_limit(model) or length
    if length > positions:
        problem = f"Rows have up to {length} tokens, but the model was made for {positions}"
        require(getattr(model.config.get_text_config(), "rope_parameters", None), f"{problem}. Lower data.seq_len.")
        warn_once(f"{problem}.")
