"""A small job with added tokens and LoRA's variants: as Headrace's keys, and as plain peft trains it."""

from dataclasses import dataclass, field

import peft
import tokenizers
import torch
import transformers

from framework.model.transforms.lora import first_factor
from tests.support.jobs import VOCABULARY, Job, tiny_model
from tests.support.launching import saved

KNOWN = VOCABULARY - 11  # tokens of the base's tokenizer. The rows use the rest too
NEW = [f"<|new{number}|>" for number in range(VOCABULARY - KNOWN)]
OLD = 7  # a known token that is named beside those
ADD_TOKENS = "model.add_tokens=[" + ",".join(f'"{token}"' for token in [*NEW, f"w{OLD}"]) + "]"


def word_tokenizer(size=KNOWN):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(size)}, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w2")


@dataclass(frozen=True)
class Variant(Job):
    """`keys` are Headrace's, and `options` are the same for peft. With `options=None` there are no adapters."""

    lr: float = 1e-2
    rows: int = 12
    keys: tuple = ()
    options: dict | None = field(default_factory=dict)
    tokens: str | None = None  # where the new tokens' rows are: "grown" or "spare"

    def base(self):
        size = KNOWN if self.tokens == "grown" else VOCABULARY
        changes = {"num_hidden_layers": 2, "vocab_size": size} | self.changes
        model = tiny_model(self.architecture, tie_word_embeddings=self.tied, **changes)
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(weight, std=0.02)
        return model

    def model(self):
        model = self.base()
        tables = {path: table for path, table in model.named_modules() if path.endswith(("tokens", "wte", "lm_head"))}
        if self.tokens:
            means = {path: table.weight.detach().mean(0) for path, table in tables.items()}
            model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
            for path, mean in means.items():
                model.get_submodule(path).weight.data[KNOWN:] = mean
        if self.options is None:
            return model
        options = {"target_modules": "all-linear", "fan_in_fan_out": self.architecture == "gpt2"} | self.options
        if self.tokens:
            whole = options.get("modules_to_save", ())
            paths = [path for path in list(tables)[: 1 if self.tied else 2] if not path.endswith(tuple(whole))]
            options["trainable_token_indices"] = {path: [OLD, *range(KNOWN, VOCABULARY)] for path in paths} or None
        model = peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=6, **options), model)
        for name, weight in model.named_parameters():
            if "lora_A" in name:
                weight.data = first_factor(name, weight.shape, self.seed)
        return model

    def words(self, folder, *more):
        """Saves the base and the rows, and returns the job's keys."""
        words = saved(folder, Job(self.architecture, lr=self.lr, rows=self.rows))
        self.base().save_pretrained(folder / "base")
        if self.tokens:
            word_tokenizer().save_pretrained(folder / "base")
        lora = [] if self.options is None else ["lora.rank=4", "lora.alpha=6"]
        return [
            *words,
            "train.compile=false",
            "swap=prefetch",
            *lora,
            *[ADD_TOKENS] * bool(self.tokens),
            *self.keys,
            *more,
        ]
