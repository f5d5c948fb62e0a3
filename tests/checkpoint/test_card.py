"""Model cards say what was trained, keep users' text as text, and publish nothing private."""

import shutil
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from framework.checkpoint.card import ModelCard, publishable
from framework.checkpoint.offline import export_checkpoint
from tests.support.jobs import tiny_model
from tests.support.launching import run_here

TOKEN = "hf_" + "a1" * 17


def read(folder):
    """The front matter, and each section's values."""
    _, front_matter, body = (Path(folder) / "README.md").read_text("utf-8").split("---\n", 2)
    parts = MarkdownIt().parse(body)
    titles = [part.content for part in parts if part.type == "inline"][1:]
    blocks = [yaml.safe_load(part.content) for part in parts if part.type == "fence"]
    return yaml.safe_load(front_matter), dict(zip(titles, blocks, strict=True))


def test_hub_names_go_into_the_front_matter_and_local_files_do_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/rows.jsonl").touch()
    sources = ["data/rows.jsonl", "org/chat:default:train[:10%]", {"path": "org/other", "weight": 2}, "builtin:pydoc"]
    ModelCard.of("org/base", {}, {"train": sources}).with_results(eval_loss=1.5).write(tmp_path, tiny_model(), True)
    metadata, sections = read(tmp_path)
    assert metadata["base_model"] == "org/base" and metadata["datasets"] == ["org/chat", "org/other"]
    assert metadata["library_name"] == "peft" and metadata["pipeline_tag"] == "text-generation"
    assert sections["Data"] == {"train": sources} and sections["Results"] == {"eval_loss": 1.5}
    assert not ModelCard.of("data", {}).base_is_on_hub
    assert ModelCard.of("/home/me/.cache/hub/models--org--base/snapshots/0abc", {}).base == "org/base"


def test_users_text_stays_text(tmp_path):
    texts = ["```\n# Title\n````", "---\nlicense: mit\n---", "<script>x</script>", "no", "007", "${a.b}", "/think"]
    texts += ["</s>", "<|im_end|>", "\x1b[2J\u2028é\ud800", "a: [b](c) #d"]
    settings = {"model": {"add_tokens": texts, "tokenizer": "bytes"}, **dict.fromkeys(texts, 1)}
    ModelCard.of(str(tmp_path / "`a`: *b*"), settings).write(tmp_path, tiny_model(), False)
    metadata, sections = read(tmp_path)
    assert sections["Settings"] == settings and sections["Base model"]["local folder"] == "`a`: *b*"
    assert "base_model" not in metadata


@pytest.mark.parametrize(
    ("given", "published"),
    [
        ("/home/me/my data/rows.jsonl", "rows.jsonl"),
        ("~/rows.jsonl", "rows.jsonl"),
        ("../../me/rows.jsonl", "rows.jsonl"),
        (Path("/home/me/base"), "base"),
        ("see /home/me/notes.txt", "see notes.txt"),
        ("https://me:pass@example.org/rows.jsonl?signature=abc", "https://example.org/rows.jsonl"),
        (f"Bearer {TOKEN}", "Bearer (hidden)"),
        (
            {"token": "a", "api_key": "b", "pad_token": "c"},
            {"token": "(hidden)", "api_key": "(hidden)", "pad_token": "c"},
        ),
        ([{"path": "/home/me/a.csv", "name": None}], [{"path": "a.csv"}]),
    ],
    ids=range(9),
)
def test_nothing_private_is_published(given, published):
    assert publishable(given) == published


def test_a_checkpoint_of_the_first_release_gets_a_card(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1" / "run", tmp_path / "run")
    _, sections = read(export_checkpoint(tmp_path / "run", tmp_path / "model"))
    assert sections["Results"] == {"step": 2} and sections["Settings"]["optimizer.lr"] > 0


def test_a_run_and_its_checkpoint_give_the_same_cards(words, tmp_path):
    (tmp_path / "base" / "README.md").write_text("The base's own card")
    run_here([*words, "lora.rank=2", "train.steps=2", "output_dir=run"])
    export_checkpoint(Path("run"), Path("again"))
    for folder, again, library in (("run/model", "again", "transformers"), ("run/adapter", "again-adapter", "peft")):
        metadata, sections = read(folder)
        assert metadata["library_name"] == library and "base_model" not in metadata
        assert sections["Base model"]["local folder"] == "base" and sections["Data"]["train"].endswith(".jsonl")
        assert sections["Settings"]["lora"]["rank"] == 2 and sections["Results"]["step"] == 2
        assert read(again)[1]["Results"]["step"] == 2
        assert read(again)[1] | {"Results": None} == sections | {"Results": None}
        text = Path(folder, "README.md").read_text()
        assert str(tmp_path) not in text and "own card" not in text
