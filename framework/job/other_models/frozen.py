"""Opens the model that `objective.reference` or `objective.teacher` names."""

from dataclasses import dataclass, replace
from typing import Any

from framework.data.batching.steps import Batching
from framework.errors import HeadraceError, require
from framework.job.config import Config
from framework.model.config import ModelConfig
from framework.model.hf.heads import refuse_other_head
from framework.model.hf.origin import Origin
from framework.model.hf.source import DTYPES, open_model, position_limit, refuse_adapter
from framework.model.hf.vocabulary.tokenizer import pretrained_tokenizer
from framework.model.tokens import TokenChain
from framework.model.transforms.isolation import avoid_masks, isolate_documents, require_causal
from framework.model.transforms.kernels import chain_with_kernels


@dataclass(frozen=True)
class FrozenModel:
    """A model's chain, and where its weights come from."""

    chain: TokenChain
    origin: Origin

    @staticmethod
    def open(config: Config, student: TokenChain, batching: Batching, tokenizer: Any) -> "FrozenModel | None":
        """Opens the model if the config names one, and refuses it unless it can take the student's micro-batches."""
        key = "teacher" if config.objective.teacher else "reference"
        path, own = getattr(config.objective, key), config.model
        if path is None:
            return None
        named = f"objective.{key}={path}"
        quantize = config.objective.teacher_quantize
        model = ModelConfig(path, trust_remote_code=own.trust_remote_code, kernels=own.kernels, quantize=quantize)
        if path == own.path:
            model = replace(model, revision=own.revision, config=own.config)
        try:
            base = open_model(model, DTYPES[config.train.precision or ""]).requires_grad_(False)
            refuse_adapter(path, model.revision)
            refuse_other_head(base)
            origin = Origin(model, base, None, config.train.seed, student.device)
            chain = (chain_with_kernels if own.kernels else TokenChain)(base, student.device, student.compiled)
            require_causal(chain)
        except HeadraceError as error:
            raise HeadraceError(
                f"{named} must be a whole language model that model.path would take. As that, it is refused: {error}"
            ) from error
        chain.pack(origin.encodings)
        _require_same_vocabulary(
            named, chain, student, pretrained_tokenizer(path, own.trust_remote_code, model.revision), tokenizer
        )
        longest = batching.longest or batching.length
        has_rotary_positions = getattr(base.config.get_text_config(), "rope_parameters", None)
        require(
            has_rotary_positions or longest <= (position_limit(base) or longest),
            f"Rows have up to {longest} tokens, but {named} was made for {position_limit(base)}. Lower data.seq_len.",
        )
        if batching.documents:
            require(isolate_documents(chain, own.kernels), f"{named} cannot take packed rows. Set data.pack=false.")
        elif student.device.type == "cuda" and own.kernels:
            avoid_masks(chain, longest)
        return FrozenModel(chain, origin)


def _require_same_vocabulary(named: str, chain: TokenChain, student: TokenChain, theirs: Any, ours: Any) -> None:
    """Compares the tokenizers if both models have one. Their tables may then differ in unused rows."""
    if theirs is None or ours is None:
        sizes = chain.vocabulary, student.vocabulary
        require(sizes[0] == sizes[1], f"{named} has {sizes[0]:,} tokens, but the model has {sizes[1]:,}")
        return
    their_ids = theirs.get_vocab()
    differing = sorted(token for token, number in ours.get_vocab().items() if their_ids.get(token) != number)
    require(
        not differing,
        f"{named} has another vocabulary than the model: {len(differing):,} tokens differ, such as {differing[:1]}",
    )
