"""A target token whose frozen row was never trained is named before training."""

import shlex

import pytest
import torch

from framework.job.compose import compose
from framework.job.prepare import Target, check_targets, prepare
from framework.model.hf.vocabulary.untrained_tokens import untrained_rows
from tests.data.support import CHATML, EOS, STOP, chat, tokenizer_with, write
from tests.support.jobs import tiny_model
from tests.support.launching import ROOT, run_here, stored


def trained_table(rows=5000, width=128):
    """As after pretraining: the rows have grown, and share a large part."""
    torch.manual_seed(0)
    return 0.1 * torch.randn(rows, width) + 0.1 * torch.randn(width)


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ([7, 4000], lambda table: table[7].clone()),
        ([7, 4000], lambda table: table[7] + 0.002 * torch.randn(2, 128)),
        (list(range(50, 300)), lambda table: table[50] + 0.003 * torch.randn(250, 128)),
        ([9], lambda table: 0),
        ([9], lambda table: table.mean(0)),
        ([9, 10, 11], lambda table: 0.02 * torch.randn(3, 128)),
        ([9, 10, 11], lambda table: 0.05 * torch.randn(3, 128)),
    ],
    ids=["equal", "near", "cluster", "zero", "mean", "faint", "drawn"],
)
def test_exactly_the_untrained_rows_are_found(rows, values):
    table = trained_table()
    table[rows] = values(table)
    assert untrained_rows(table, 0.05).nonzero().flatten().tolist() == rows


@pytest.mark.parametrize("width", [16, 32, 128])
def test_a_table_that_is_all_as_drawn_has_none(width):
    torch.manual_seed(0)
    assert not untrained_rows(0.02 * torch.randn(50_000, width), 0.02).any()


def words_for(folder, alike, tied=False):
    model = tiny_model(vocab_size=264, eos_token_id=EOS, tie_word_embeddings=tied)
    model.lm_head.weight.data[alike] = model.lm_head.weight.data[263].clone()
    model.save_pretrained(folder / "base")
    tokenizer_with(CHATML).save_pretrained(folder / "base")
    rows = write(folder, [{"messages": chat("Z?", "Yes.")}] * 2)
    return [f"model.path={folder}/base", f"data.train={rows}", f"output_dir={folder}/run", "train.steps=1"]


def check(words):
    check_targets(prepare(compose(words), Target(False, 1, None)))


def test_a_run_warns_of_its_end_token_and_the_ways_out_work(tmp_path, warnings_logged):
    words = [*words_for(tmp_path, [STOP]), "lora.rank=2", "swap=prefetch"]
    run_here(words)
    [warning] = warnings_logged()
    assert all(part in warning for part in ("'<|stop|>' (259)", "will not stop", "chat_template=plain"))
    check([*words, "data.chat_template=plain"])
    [key] = shlex.split(warning.partition("Train their rows with ")[2].partition(", or ")[0])
    head = stored(run_here([*words, key, f"output_dir={tmp_path}/again"]) / "model")["lm_head.weight"]
    assert warnings_logged() == [warning] and not head[STOP].equal(head[263])


@pytest.mark.parametrize(
    ("token", "tied", "more", "said"),
    [
        ("<|stop|>", True, "lora.rank=2", "'<|stop|>'"),
        ("<|stop|>", True, "train.freeze=[embed_tokens]", "embed_tokens.weight out of train.freeze"),
        ("<|stop|>", False, "train.freeze=[lm_head]", "lm_head.weight out of train.freeze"),
        ("Y", False, "lora.rank=2", "'Y'"),
        ("Z", False, "lora.rank=2", None),  # it is only in the prompt
        ("<|stop|>", False, "train.freeze=[embed_tokens]", None),
        ("<|stop|>", False, "lora.rank=2 model.init=random", None),
    ],
)
def test_only_targets_with_frozen_pretrained_rows_are_named(tmp_path, warnings_logged, token, tied, more, said):
    check([*words_for(tmp_path, [tokenizer_with().convert_tokens_to_ids(token)], tied), *more.split()])
    assert [said in warning for warning in warnings_logged()] == ([True] if said else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "warns"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "examples/chats.jsonl", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "examples/chats.jsonl", False),
        ("openai-community/gpt2", "README.md", False),
    ],
)
def test_real_models(tmp_path, warnings_logged, model, data, warns):
    is_chat = data.endswith(".jsonl")
    rows = ROOT / data if is_chat else write(tmp_path, (ROOT / data).read_text())
    template = ["data.chat_template=HuggingFaceTB/SmolLM2-135M-Instruct"] if is_chat else []
    check([f"model.path={model}", f"data.train={rows}", "lora.rank=2", *template])
    found = [warning for warning in warnings_logged() if "cannot learn" in warning]
    assert ["<|im_end|>" in warning for warning in found] == [True] * warns
