"""Rows with images: their tokens and tensors, the shapes that they come in, and the cache."""

import base64
import csv
import json
import threading
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
import torch

from framework.data.images import inputs, sources
from framework.data.rows import images_of
from framework.errors import HeadraceError
from tests.data.images import Model, asking, saved
from tests.data.support import chat, corpus_of, shown, write
from tests.support.processors import FAMILIES, noise, own_inputs, save_processor, toy_processor, write_image_rows

A, B = noise(1, (16, 8)), noise(2, (8, 24))  # of 2 and 3 tokens
IMAGE = {"type": "image"}


@pytest.fixture
def model(tmp_path):
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")
    return Model(tmp_path / "model")


def text(words):
    return {"type": "text", "text": words}


def tokens(count):
    return "<|vision_start|>" + "<|image_pad|>" * count + "<|vision_end|>"


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_inputs_are_the_processors_own(tmp_path, family):
    path, model = write_image_rows(tmp_path / "data"), Model(tmp_path / "model", family)
    corpus, processor = model.corpus(path), toy_processor(family)
    for number, row in enumerate(corpus.train):
        assert row.input_ids.tolist() == own_inputs(processor, path, [number])["input_ids"][0].tolist()
        learned = model.tokenizer().decode(row.labels[row.labels != -100], skip_special_tokens=True)
        assert learned.strip() == f"It has {number}."
    size = 1 if family == "mllama" else 3  # whose rows never share a micro-batch
    dealt = model.dealt(corpus, size)
    for at, step in enumerate(dealt.shape.steps(dealt.rows, 3)):
        (batch,), own = step.batches, own_inputs(processor, path, [at] if size == 1 else [2, 1, 0])
        assert torch.equal(batch.input_ids, own.pop("input_ids") * own.pop("attention_mask"))
        torch.testing.assert_close(batch.image_inputs, dict(own) if "pixel_values" in own else None, rtol=0, atol=0)
    heaviest = dealt.shape.limits.with_images.image_inputs
    assert torch.equal(heaviest["pixel_values"], own_inputs(processor, path, [2])["pixel_values"])


def test_every_shape_gives_the_same_row(tmp_path, model):
    url = "data:image/png;base64," + base64.b64encode(saved(B)).decode()
    names, marked, parts = ["a.png", "b.png"], "<image>Is it<image>?", [IMAGE, text("Is it"), IMAGE, text("?")]
    inline = [{"type": "image", "image": "a.png"}, text("Is it"), {"type": "image_url", "image_url": {"url": url}}]
    records = [
        asking(marked, names),
        asking(parts, [{"path": "a.png", "bytes": None}, url]),
        asking([text(marked)], [str(tmp_path / "a.png"), url.partition(",")[2]]),
        asking([part | {"index": None, "text": part.get("text")} for part in parts], names),
        {"messages": chat([*inline, text("?")], "Yes.")},
        asking([*inline, text("?")], ["a.png", url]),
        asking([IMAGE | {"index": 1}, text("Is it"), IMAGE | {"index": 0}, text("?")], names[::-1]),
        {"conversations": [{"from": "human", "value": marked}, {"from": "gpt", "value": "Yes."}], "image": names},
        {"instruction": marked, "output": "Yes.", "Images": names},
        {"prompt": chat(parts), "completion": [{"role": "assistant", "content": [text("Yes.")]}], "images": names},
    ]
    rows = model.corpus(write(tmp_path, records)).train
    request = f"<|im_start|>user\n{tokens(2)}Is it{tokens(3)}?<|im_end|>\n"
    assert shown(rows[0], model.tokenizer()) == f"{request}<|im_start|>assistant\n«Yes.<|im_end|>»\n"
    assert len(rows) == len(records) and {rows[at : at + 1].digest for at in range(len(rows))} == {rows[:1].digest}

    embedded = asking(parts, [{"bytes": saved(image), "path": "gone.png"} for image in (A, B)])
    embedded["messages"][1]["content"] = [text("Yes.")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([embedded]), tmp_path / "a.parquet")
    (tmp_path / "tables").mkdir()
    with (tmp_path / "tables/a.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file).writerows([["q", "a", "photos"], [marked, "Yes.", names]])
    columns = {"prompt": "q", "completion": "a", "images": "photos"}
    table = model.corpus(tmp_path / "tables", columns=columns, image_folder=str(tmp_path))
    for corpus in (model.corpus(tmp_path / "a.parquet"), table):
        assert corpus.train.digest == rows[:1].digest
        own = toy_processor("qwen2_5_vl").image_processor([A, B], return_tensors="pt")
        assert torch.equal(model.batch(corpus).image_inputs["pixel_values"], own["pixel_values"])


def test_images_with_no_place_open_the_first_request(tmp_path, model, warnings_logged):
    records = [asking("Is it?", "a.png") | {"system": "Look."}, asking("<image>Is it?", "a.png") | {"system": "Look."}]
    rows = model.corpus(write(tmp_path, records)).train
    assert rows[:1].digest == rows[1:].digest
    (warning,) = warnings_logged()
    assert "1 of 2 rows have images but no <image> mark" in warning


def test_an_image_is_prompt_enough(tmp_path, model):
    records = [{"prompt": prompt, "completion": "Yes.", "image": "a.png"} for prompt in ("<image>", "", None)]
    rows = model.corpus(write(tmp_path, [*records, {"instruction": "", "output": "Yes.", "image": "a.png"}])).train
    assert [rows[at : at + 1].digest for at in range(len(rows))] == [rows[:1].digest] * 4


def test_marks_in_a_source_whose_images_are_not_found_get_a_warning(tmp_path, model, warnings_logged):
    assert model.corpus(write(tmp_path, [{"messages": chat("<image>", "a"), "photo": "a.png"}])).processor is None
    (warning,) = warnings_logged()
    assert "line 1 has an <image> mark, but no image" in warning and "data.columns.images" in warning


def test_a_dropped_row_comes_back_once_its_image_is_scaled_down(tmp_path, model):
    noise(3, (32, 32)).save(tmp_path / "b.png")
    path = write(tmp_path, [asking("<image>", ["a.png"], "a"), asking("And now<image>", ["b.png"], "a")])
    seq_len = 26  # which the larger image ends after
    before = model.corpus(path, seq_len)
    assert len(before.train) == 1 and list(before.tallies[0].left_out_images) == [str(tmp_path / "b.png")]
    A.save(tmp_path / "b.png")
    assert len(model.corpus(path, seq_len).train) == 2


def test_a_replica_decodes_only_the_images_of_its_own_micro_batches(tmp_path, model):
    dealt = model.dealt(model.corpus(write(tmp_path, [asking("<image>", ["a.png"])] * 5)), 5)
    (step,) = replace(dealt.shape, micro_batch_size=1).steps(dealt.rows, 5, share=(1, 2))
    assert [batch.image_inputs is not None for batch in step.batches] == [False, True, False, True, False]


def test_an_image_is_never_cut(tmp_path, model):
    path = write(tmp_path, [{"messages": chat("<image>", "a", "<image>", "b"), "images": ["a.png", "b.png"]}])
    whole = model.corpus(path).train[0]
    _, second = images_of(whole).images
    for seq_len in (second.start - 1, second.start + 1, second.stop - 1):
        corpus = model.corpus(path, seq_len)
        assert shown(corpus.train[0], model.tokenizer()).endswith("«a<|im_end|>»")
        assert model.batch(corpus).image_inputs["image_grid_thw"].tolist() == [[1, 2, 4]]
    assert len(model.batch(model.corpus(path, second.stop)).image_inputs["image_grid_thw"]) == 2
    with pytest.raises(HeadraceError, match=r"dropped, since their images do not fit in data\.seq_len=8"):
        model.corpus(path, 8)


def test_packed_rows_have_their_documents_images_in_order(tmp_path, model):
    records = [asking("<image>", ["b.png"]), {"text": "plain"}, asking("x<image>", ["a.png"])]
    corpus = model.corpus(write(tmp_path, records))
    batch, pad = model.batch(corpus, packed_to=100), model.tokenizer().convert_tokens_to_ids("<|image_pad|>")
    assert batch.size == 1 and batch.image_inputs["image_grid_thw"].tolist() == [[1, 6, 2], [1, 2, 4]]
    assert torch.equal(batch.image_inputs["mm_token_type_ids"], (batch.input_ids == pad).long())
    assert len(model.dealt(corpus, 1, packed_to=100).shape.limits.with_images.image_inputs["image_grid_thw"]) == 2


def test_both_sides_of_a_pair_have_its_images(tmp_path, model):
    pair = {"prompt": "<image>Which?", "chosen": "This.", "rejected": "That one.", "images": ["b.png"]}
    batch = model.batch(model.corpus(write(tmp_path, [pair]), kind="pairs"))
    assert batch.image_inputs["image_grid_thw"].tolist() == [[1, 6, 2]] * 2


def test_a_mix_takes_the_processors_template_even_if_images_come_late(tmp_path, model, monkeypatch):
    monkeypatch.setattr(sources, "_FIRST_ROWS", 1)
    folder = tmp_path / "model"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": FAMILIES["qwen2_5_vl"].template}))
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    words = write(tmp_path, [{"messages": chat(f"What is an <image> tag, {at}?", "HTML.")} for at in "12"])
    words = words.rename(tmp_path / "words.jsonl")
    alone = model.corpus(words)
    assert alone.processor is None and alone.train.digest == corpus_of(words, model.tokenizer()).train.digest

    late = write(tmp_path, [{"messages": chat("1?", "a")}, *(asking("<image>", [f"{name}.png"]) for name in "ab")])
    corpus = model.corpus([str(words), str(late)], eval_fraction=0.3)
    rows = [*corpus.train, *corpus.held_out]
    assert all(shown(row, model.tokenizer()).startswith("<|im_start|>user\n") for row in rows)
    assert sorted(image.width for side in (corpus.train, corpus.held_out) for image in side.images()) == [8, 16]


def test_a_changed_image_is_noticed_by_the_cache_the_digest_and_a_step(tmp_path, model, cache, warnings_logged):
    path = write(tmp_path, [asking("<image>", ["a.png"])])
    before = model.corpus(path)
    (index,) = cache.glob("*/*/index")
    written = index.stat().st_mtime_ns
    assert model.corpus(path).train.digest == before.train.digest and index.stat().st_mtime_ns == written
    noise(3, A.size).save(tmp_path / "a.png")
    assert model.corpus(path).train.digest != before.train.digest and not warnings_logged()
    with pytest.raises(HeadraceError, match=r"a\.jsonl, line 1: the image .*a\.png' has changed since the run began"):
        model.batch(before)
    (tmp_path / "a.png").unlink()
    with pytest.raises(HeadraceError, match="does not exist"):
        model.corpus(path)


def test_threads_decode_one_step_ahead_and_no_further(tmp_path, model, monkeypatch):
    dealt = model.dealt(model.corpus(write(tmp_path, [asking("<image>", ["a.png"])] * 9)), 1)
    threads, loaded, load = [], threading.Semaphore(0), inputs.load_image

    def watched(image):
        threads.append(threading.current_thread())
        loaded.release()
        return load(image)

    monkeypatch.setattr(inputs, "load_image", watched)
    steps = dealt.shape.steps(dealt.rows, 9)
    next(steps)
    assert loaded.acquire(timeout=60) and loaded.acquire(timeout=60)
    del steps
    assert len(threads) == 2 and not any(thread.is_alive() for thread in threads)


def test_settings_reach_their_part_of_the_processor_and_its_files(tmp_path):
    model = Model(tmp_path / "model", "idefics3", do_image_splitting=False, image_seq_len=3)
    path = write_image_rows(tmp_path / "data", [1])
    corpus = model.corpus(path)
    assert [image.stop - image.start for image in corpus.train.images()] == [3 + 3]  # with the tokens around it
    assert Model(tmp_path / "model").corpus(path).train.lengths[0] > corpus.train.lengths[0]
    for file in corpus.processor.files:
        (tmp_path / "model" / file.name).write_bytes(file.read_bytes())
    assert Model(tmp_path / "model").corpus(path).train.digest == corpus.train.digest
    with pytest.raises(HeadraceError, match=r"no setting of Idefics3Processor\. Did you mean do_image_splitting"):
        Model(tmp_path / "model", image_splitting=False).corpus(path)


def test_a_part_of_a_size_may_be_changed_unless_another_setting_overrules_it(tmp_path):
    path, smaller = write_image_rows(tmp_path / "data", [1]), {"size": {"longest_edge": 128}}
    for settings in (smaller, {"max_pixels": 128}):
        (image,) = Model(tmp_path / "model", **settings).corpus(path).train.images()
        assert image.stop - image.start == 1
    save_processor("qwen2_5_vl", tmp_path / "model", min_pixels=64, max_pixels=1024)
    with pytest.raises(HeadraceError, match=r"data\.processor\.size has no effect"):
        Model(tmp_path / "model", **smaller).corpus(path)
