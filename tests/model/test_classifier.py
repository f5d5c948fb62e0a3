"""Opening a model with a score head, and the pad token of its export."""

import json

import pytest
import tokenizers
import torch
import transformers

from framework.cli.plan import preview_for, preview_here
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.config import ModelConfig
from framework.model.hf.padding import set_pad_token
from framework.model.hf.source import open_model
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from framework.model.hf.vocabulary.tokenizer_files import write_tokenizer
from framework.profiling.estimates import Hardware
from tests.model.test_families import _TEXT, _TOWERS
from tests.support.jobs import tiny_config
from tests.support.launching import metrics, run_here, stored
from tests.support.scoring import CLASSES, LOAD, ScoringJob, in_a_batch, one_by_one, with_adapter

EOS = "<|end of text|>"


def prepared(words):
    job = prepare(compose(words), Target(False, 1, None))
    job.origin.weights()
    return job


def save_classifier(folder, labels, **changes):
    config = tiny_config(id2label=dict(enumerate(labels)), **changes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder / "base")


def test_a_preset_trained_on_text_gives_trainings_scores_without_headrace(tmp_path):
    """Its tokenizer has only an EOS, which ends every row, and its embedding has no row to spare."""
    rows = [{"prompt": "Is ÿ a letter? ", "chosen": "Yes" + "!" * at, "rejected": "No, ÿ"} for at in range(4)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = [f"data.{key}={tmp_path}/rows.jsonl" for key in ("train", "eval")]
    run = run_here([*words, "model=tiny", "objective=reward", f"output_dir={tmp_path}/run", "optimizer.lr=1e-3"])

    model, tokenizer = LOAD(run / "model"), transformers.AutoTokenizer.from_pretrained(run / "model")
    texts = [row["prompt"] + row[side] + EOS for row in rows for side in ("chosen", "rejected")]
    assert tokenizer(texts).input_ids == byte_tokenizer()(texts).input_ids
    scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    loss = -torch.nn.functional.logsigmoid(scores[0::2] - scores[1::2]).mean()
    assert metrics(run)[-1]["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)

    pipeline = transformers.pipeline("text-classification", str(run / "model"), device="cpu")
    assert [result["score"] for result in pipeline(texts)] == pytest.approx(scores.flatten().tolist(), abs=1e-5)
    model.config.pad_token_id = None  # then it reads the last token, as a server does
    torch.testing.assert_close(one_by_one(model, tokenizer(texts).input_ids), scores)


@pytest.mark.parametrize(
    ("added", "pad", "last", "wanted"),
    [
        (["<a>", "<pad>"], "<a>", [], "<a>"),
        (["<a>", "<pad>"], "<a>", ["<a>"], "<pad>"),
        (["<unk>", "<reserved_0>"], EOS, [], "<reserved_0>"),
        (["<a>"], None, [], "<|pad|>"),
    ],
)
def test_the_pad_token_ends_no_row_and_leaves_text_as_it_was(tmp_path, added, pad, last, wanted):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.pad_token, tokenizer.padding_side = pad, "left"
    tiny_config(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    model = open_model(ModelConfig(str(tmp_path)), torch.float32, CLASSES)
    write_tokenizer(set_pad_token(model, tokenizer, tokenizer.convert_tokens_to_ids(last)), tmp_path)

    loaded, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "ÿ þ <a>" + EOS
    assert (loaded.pad_token, loaded.pad_token_id, loaded.padding_side) == (wanted, model.config.pad_token_id, "right")
    assert loaded(text).input_ids == tokenizer(text).input_ids and len(loaded) == len(tokenizer)
    assert tokenizer.pad_token == pad


def test_a_tokenizer_with_no_token_to_spare_is_refused(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tiny_config().save_pretrained(tmp_path)
    model = open_model(ModelConfig(str(tmp_path)), torch.float32, CLASSES)
    with pytest.raises(HeadraceError, match="no token to spare"):
        set_pad_token(model, transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="c"), {2})


def test_a_classifier_goes_on_with_its_head_and_its_order_of_classes(tmp_path, warnings_logged):
    job, order = ScoringJob("classify"), ("good", "bad", "fair")
    words = job.saved(tmp_path)
    save_classifier(tmp_path, order, pad_token_id=2)
    run = run_here(words)
    first, rows = LOAD(tmp_path / "base", pad_token_id=None), job.steps()[0]
    labels = torch.tensor([order.index(row["label"]) for row in rows])
    loss = torch.nn.functional.cross_entropy(one_by_one(first, job.sequences(rows)), labels)
    assert metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert LOAD(run / "model").config.label2id == {"good": 0, "bad": 1, "fair": 2}
    assert any("Rows end with the checkpoint's pad token" in text for text in warnings_logged())


def test_a_new_head_follows_the_seed(tmp_path, warnings_logged):
    words = ScoringJob("reward").saved(tmp_path)
    origins = [prepared([*words, f"train.seed={seed}"]).origin for seed in (0, 0, 1)]
    first, again, other = (dict(origin.weights()(["score.weight"]))["score.weight"] for origin in origins)
    assert first.equal(again) and not first.equal(other)
    assert not warnings_logged()


def test_what_cannot_be_trained_is_refused(tmp_path):
    words = ScoringJob("classify").saved(tmp_path)

    def refused(message, *more):
        with pytest.raises(HeadraceError, match=message):
            prepared([*words, *more])

    refused("a score head must train", "train.freeze=[score]")
    save_classifier(tmp_path, ["no", "yes"])
    refused(r"head gives 2 classes \(no, yes\), but this job needs 3 classes \(bad, fair, good\)")
    tiny_config().save_pretrained(tmp_path / "base")  # which names no class
    refused("has a head of its own, score.weight")
    tiny_config(architectures=["LlamaForTokenClassification"]).save_pretrained(tmp_path / "base")
    refused("was saved from a LlamaForTokenClassification")
    tiny_config("mamba").save_pretrained(tmp_path / "base")
    refused("no sequence classifier for mamba models")
    tiny_config("roberta").save_pretrained(tmp_path / "base")
    refused("RobertaForSequenceClassification has no `score` head")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_vision_language_checkpoint_becomes_a_whole_classifier(tmp_path, kind):
    job = ScoringJob("classify", lora=True)
    words = job.saved(tmp_path)
    text = _TEXT | ({"linear_num_value_heads": 2, "linear_num_key_heads": 2} if kind == "qwen3_5" else {})
    text |= {"layer_types": ["linear_attention", "full_attention"]} if kind == "qwen3_5" else {}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=_TOWERS[kind])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    run = run_here(words)

    first = {key for key in stored(tmp_path / "base") if "lm_head" not in key}
    assert stored(run / "model").keys() == first | {"score.weight"}
    labels = torch.tensor([CLASSES.index(row["label"]) for row in job.rows()])
    for model in (LOAD(run / "model"), with_adapter(tmp_path / "base", run / "adapter")):
        loss = torch.nn.functional.cross_entropy(in_a_batch(model, job.sequences()), labels)
        assert metrics(run)[-1]["eval_loss"] == pytest.approx(loss.item(), rel=2e-4)


@pytest.mark.parametrize("objective", ["reward", "classify"])
def test_a_plan_needs_no_data(objective):
    words = ["model=tiny", f"objective={objective}", "swap=prefetch", "swap.gpu_memory=8GiB", "data.seq_len=32"]
    assert "tokens/s" in "".join(preview_for(compose(words), Hardware()))


@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_plan_measures_the_score_head(device, tmp_path, packed):
    job = ScoringJob("classify" if packed else "reward")
    words = [*job.saved(tmp_path), f"data.pack={packed}", "data.seq_len=36"]
    assert "tokens/s" in "".join(preview_here(World(device), compose(words)))
