"""Folders that hold more, or something else, than a language model."""

import json

import peft
import pytest
import transformers

from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from tests.support.jobs import tiny_config, tiny_model


def opened(folder, *words):
    job = prepare(compose([f"model.path={folder}", *words]), Target(False, 1, None))
    return dict(job.origin.weights()(["model.norm.weight"]))


def set_architectures(folder, names):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": names}))


def save_adapter(folder):
    peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules=["up_proj"])).save_pretrained(folder)


def test_an_adapter_beside_the_weights_is_refused_until_it_is_moved(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    save_adapter(tmp_path)
    with pytest.raises(HeadraceError, match=r"adapter beside its weights.*move adapter_config\.json"):
        opened(tmp_path)
    assert opened(tmp_path, "model.init=random")
    (tmp_path / "adapter_config.json").unlink()
    assert opened(tmp_path)


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_alone_is_refused_by_name(tmp_path, with_config):
    save_adapter(tmp_path)
    if with_config:
        tiny_config().save_pretrained(tmp_path)
    with pytest.raises(HeadraceError, match="holds an adapter, and not a whole model"):
        opened(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_another_heads_checkpoint_is_refused(tmp_path, head, tied):
    auto = getattr(transformers, f"AutoModelFor{head}")
    auto.from_config(tiny_config(tie_word_embeddings=tied)).save_pretrained(tmp_path)
    with pytest.raises(HeadraceError, match=f"saved from a LlamaFor{head}, so it is a classifier"):
        opened(tmp_path)


@pytest.mark.parametrize("names", [None, ["LlamaModel"], ["OwnJudge"]])
def test_a_head_that_the_config_does_not_name_is_refused_until_asked_for(tmp_path, names):
    config = tiny_config(tie_word_embeddings=True, num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    set_architectures(tmp_path, names)
    with pytest.raises(HeadraceError, match=r'a head of its own, score\.weight.*\["LlamaForCausalLM"\]'):
        opened(tmp_path)
    set_architectures(tmp_path, ["LlamaForCausalLM"])
    assert opened(tmp_path)


def test_bare_blocks_with_tied_embeddings_are_a_language_model(tmp_path):
    transformers.AutoModel.from_config(tiny_config(tie_word_embeddings=True)).save_pretrained(tmp_path)
    assert opened(tmp_path)
