"""Whole jobs on rows with images: mixed, packed, evaluated and resumed."""

import pytest
import torch

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.evaluation.standalone import evaluate, with_export_of
from tests.data.support import chat, write
from tests.support.jobs import tiny_model
from tests.support.launching import metrics, run_here
from tests.support.processors import noise, toy_tokenizer, write_image_rows
from tests.support.vision import save_vision_model


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image_rows(tmp_path / "data", [1, 2, 0, 1, 1, 2])
    return ["model.path=base", "data.train=data", "output_dir=run", "device=cpu", "train.batch_size=2", "train.steps=2"]


def test_a_packed_mix_is_evaluated_from_its_export_and_does_not_resume_with_another_image(tmp_path, words):
    save_vision_model("llava", tmp_path / "base", num_hidden_layers=1)
    write(tmp_path, [{"messages": chat(f"{at}?", "Yes.")} for at in range(4)])
    words += ["data.train=[data,a.jsonl]", "data.weights=[3,1]", "data.eval_fraction=0.4", "data.pack=true"]
    words += ["data.seq_len=128", "data.processor.image_mean=[0.1,0.2,0.3]"]
    folder = run_here(words)
    config, _ = with_export_of(folder, compose([], folder / "config.yaml"))
    loss = evaluate(config, World(torch.device("cpu"), threads=2)).loss
    assert loss == pytest.approx(metrics(folder)[-1]["eval_loss"], rel=1e-6)

    with pytest.raises(HeadraceError, match=r"holds another run: data\.processor"):
        run_here([*words, "train.steps=3", "data.processor.image_mean=[0.5,0.5,0.5]"])
    for file in (tmp_path / "data").glob("*.png"):
        noise(99).save(file)
    with pytest.raises(HeadraceError, match=r"holds another run: data\.train gives other tokens or images"):
        run_here([*words, "train.steps=3"])


def test_a_model_of_text_alone_refuses_images(tmp_path, words):
    tiny_model(vocab_size=300, num_hidden_layers=1).save_pretrained(tmp_path / "base")
    toy_tokenizer("llava").save_pretrained(tmp_path / "base")
    with pytest.raises(
        HeadraceError, match=r"rows\.jsonl, line 1: 'images' holds images, but the model reads only text"
    ):
        run_here(words)
