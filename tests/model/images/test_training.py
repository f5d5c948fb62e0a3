"""Jobs with images, from the command line's keys, against plain transformers and peft on one row at a time."""

from dataclasses import dataclass

import peft
import pytest
import torch
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from framework.job.base_model import open_base
from framework.job.compose import compose
from framework.job.prepare import corpus_for
from framework.model.transforms.lora import first_factor
from framework.optim.adamw import AdamWConfig
from tests.support.jobs import plain_optimizers
from tests.support.launching import assert_same_tensors, metrics, run_here, run_on, stored
from tests.support.processors import FAMILIES, own_inputs, toy_processor, write_image_rows
from tests.support.vision import family_of, save_vision_model

LOAD = transformers.AutoModelForImageTextToText.from_pretrained
CPU, TOLERANCE = torch.device("cpu"), 2e-4
COUNTS, BATCH = (1, 0, 2, 0, 0, 0, 2, 1, 1), 3  # the second step has no image
LORA = "lora.rank=4 lora.alpha=6"
_TOWER = (".visual.", ".vision_tower.", ".vision_model.")
_PROJECTOR = (".merger.", ".deepstack_merger_list.", ".multi_modal_projector.", ".connector.", ".embed_vision.")


def part_of(name):
    if any(word in f"{name}." for word in _PROJECTOR):
        return "projector"
    return "tower" if any(word in name for word in _TOWER) else "text"


@dataclass(frozen=True)
class Case:
    family: str
    keys: str = ""

    def words(self, folder, *more):
        """Saves the model and the rows, and returns the job's overrides."""
        if not (folder / "base").exists():
            save_vision_model(self.family, folder / "base")
        rows = write_image_rows(folder / "data", COUNTS)
        words = (
            f"model.path={folder}/base data.train={rows} data.eval={rows} output_dir={folder}/run data.shuffle=false "
            f"device=cpu train.precision=fp32 train.batch_size={BATCH} train.micro_batch_size=2 train.eval_first=false "
            "optimizer.lr=1e-3 optimizer.betas=[0.9,0.95] optimizer.eps=1e-4 optimizer.weight_decay=0.1 swap=prefetch"
        )
        return [*words.split(), *self.keys.split(), *more]

    def plain_model(self, folder):
        model = LOAD(folder / "base").train()
        whole = {"projector"} if "train_vision" in self.keys else set()
        whole |= {"tower"} if "train_vision=all" in self.keys else set()
        if "lora.rank" in self.keys:
            parts = ({"text", "tower", "projector"} if "lora.vision" in self.keys else {"text"}) - whole
            linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
            linear = [name for name in linear if part_of(name) != "text" or ".layers." in name]
            targets = [name for name in linear if part_of(name) in parts]
            model = peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets), model)
        else:
            whole.add("text")
        for name, weight in model.named_parameters():
            weight.requires_grad_(".lora_" in name or part_of(name) in whole)
            if "lora_A" in name:
                weight.data = first_factor(name, weight.shape, 0)
        return model

    def rows(self, folder):
        """The processor's own inputs for each row, with the job's choice of targets."""
        processor, path = toy_processor(family_of(self.family)), folder / "data" / "rows.jsonl"
        rows = [dict(own_inputs(processor, path, [number])) for number in range(len(COUNTS))]
        for inputs, row in zip(
            rows, corpus_for(open_base(compose(self.words(folder)), torch.float32)).train, strict=True
        ):
            labels = torch.full_like(inputs["input_ids"], -100)
            labels[0, : len(row.labels)] = torch.tensor(row.labels)
            inputs["labels"] = labels
        return rows


def mean_loss(model, rows):
    total = 0
    for inputs in map(dict, rows):
        labels = inputs.pop("labels")[0, 1:]
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    return total / sum(int((inputs["labels"][0, 1:] != -100).sum()) for inputs in rows)


def assert_as_plain(case, folder, steps=None, tolerance=TOLERANCE, exports=True):
    """Checks the run's figures, and the logits and weights of its exports."""
    model, rows, run = case.plain_model(folder), case.rows(folder), folder / "run"
    (optimizer,) = plain_optimizers(model, AdamWConfig(lr=1e-3, betas=[0.9, 0.95], eps=1e-4, weight_decay=0.1))
    figures = []
    for step in steps or [rows[at : at + BATCH] for at in range(0, len(rows), BATCH)]:
        (loss := mean_loss(model, rows if step is ... else step)).backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        figures.append(mean_loss(model.eval(), rows).item())
    found = [line[key] for line in metrics(run) for key in ("loss", "grad_norm", "eval_loss") if key in line]
    assert found == pytest.approx(figures, rel=tolerance)
    if not exports:
        return

    merged, report = LOAD(run / "model", output_loading_info=True)
    assert not any(report.values())
    loaded = [merged]
    if "lora.rank" in case.keys:
        loaded.append(peft.PeftModel.from_pretrained(LOAD(folder / "base"), run / "adapter"))
        assert (run / "adapter" / "preprocessor_config.json").exists()
    assert (run / "model" / "preprocessor_config.json").exists()
    inputs, base = {key: value for key, value in rows[2].items() if key != "labels"}, LOAD(folder / "base")
    wanted = model(**inputs).logits
    for each in loaded:
        assert (each(**inputs).logits - wanted).norm() <= tolerance * wanted.norm()
    assert (base(**inputs).logits - wanted).norm() > 10 * tolerance * wanted.norm()
    before = base.state_dict()
    moved = {part_of(name) for name, value in merged.state_dict().items() if not value.equal(before[name])}
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert moved == set(map(part_of, trained))


KEYS = ("", LORA, "model.train_vision=all", f"{LORA} lora.vision=true")
MORE_KEYS = ("model.train_vision=projector", f"{LORA} model.train_vision=all", "model.kernels=false")
BY_DEFAULT = {("qwen2_5_vl", KEYS[3], 1), ("gemma3", "", 2), ("mllama", KEYS[2], 1)}
CASES = [
    (family, keys, ranks) for family in (*FAMILIES, "gemma4_small", "qwen3_vl") for keys in KEYS for ranks in (1, 2)
]
CASES += [(family, keys, 1) for family in FAMILIES for keys in MORE_KEYS]


@pytest.mark.parametrize(
    ("family", "keys", "ranks"),
    [pytest.param(*case, marks=() if case in BY_DEFAULT else pytest.mark.slow) for case in CASES],
)
def test_rows_with_none_one_and_two_images_train_as_in_plain_transformers(on_ranks, tmp_path, family, keys, ranks):
    case = Case(family, keys)
    on_ranks(ranks, CPU, run_on, case.words(tmp_path))
    assert_as_plain(case, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "llava", "mllama"])
@pytest.mark.parametrize(("more", "replicas"), [("parallel.data=2", 2), ("schedule=zero_bubble", 1)])
def test_other_layouts_do_too(on_ranks, tmp_path, family, more, replicas):
    case = Case(family, "model.train_vision=all")
    on_ranks(2, CPU, run_on, case.words(tmp_path, more), replicas)
    assert_as_plain(case, tmp_path)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in ("qwen2_5_vl", "gemma3") else pytest.mark.slow) for name in FAMILIES],
)
@pytest.mark.parametrize("kernels", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_packed_documents_get_their_own_positions_and_images(tmp_path, warnings_logged, family, kernels):
    case = Case(family, f"model.kernels={kernels}")
    run_here(case.words(tmp_path, "data.pack=true", "data.seq_len=400", "train.batch_size=9", "train.epochs=1"))
    is_off = any(text.startswith("Packing is off") for text in warnings_logged())
    if not family.startswith("gemma"):  # whose packed masks are right in only some releases of transformers
        assert is_off == (family == "mllama" or (family == "qwen3_5" and not kernels))
    assert_as_plain(case, tmp_path, steps=[...], exports=False)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [f"{LORA} lora.vision=true model.train_vision=projector", ""])
def test_a_run_resumes_and_its_checkpoint_exports_the_same(tmp_path, keys):
    case, run = Case("llava", keys), tmp_path / "run"
    run_here(case.words(tmp_path, "train.steps=1", "data.eval=null"))
    with pytest.raises(HeadraceError, match=r"model\.train_vision was .*, and is \"all\""):
        run_here(case.words(tmp_path, "train.steps=3", "model.train_vision=all", "lora.vision=false"))
    run_here(case.words(tmp_path, "train.steps=3"))
    assert_as_plain(case, tmp_path)
    folder = export_checkpoint(run, None)
    assert_same_tensors(folder, run / "model")
    if keys:
        assert_same_tensors(run / "model-step-3-adapter", run / "adapter")
        assert (run / "model-step-3-adapter" / "preprocessor_config.json").exists()


@pytest.mark.slow
def test_an_adapter_of_the_tower_goes_on_with_images_and_is_refused_without(tmp_path):
    case = Case("idefics3", f"{LORA} lora.vision=true")
    run_here(case.words(tmp_path))
    again = Case("idefics3", f"lora.adapter={tmp_path}/run/adapter").words(tmp_path, f"output_dir={tmp_path}/next")
    run_here([*again, "train.eval_first=true"])
    assert metrics(tmp_path / "next")[0]["eval_loss"] == pytest.approx(metrics(tmp_path / "run")[-1]["eval_loss"])
    assert stored(tmp_path / "next/adapter").keys() == stored(tmp_path / "run/adapter").keys()
    text = write_image_rows(tmp_path / "text", (0, 0))
    with pytest.raises(HeadraceError, match=r"adapts model\.connector.*does not run on this data"):
        run_here([*again, f"output_dir={tmp_path}/third", f"data.train={text}", "data.eval=null"])


@pytest.mark.parametrize(
    ("keys", "counts", "message"),
    [
        ("model.train_vision=all", (0,), "model.train_vision trains the parts that read images, but the data has none"),
        (f"{LORA} lora.vision=true lora.targets=[down_proj]", (1,), "lora.vision=true finds no linear layer to adapt"),
        ("objective=distill objective.teacher=other", (1,), "objective=distill does not take"),
    ],
)
def test_keys_that_do_not_suit_the_data_are_refused(tmp_path, keys, counts, message):
    rows = write_image_rows(tmp_path / "few", counts)
    with pytest.raises(HeadraceError, match=message):
        run_here(Case("llava", keys).words(tmp_path, f"data.train={rows}", "data.eval=null"))


@pytest.mark.gpu
def test_on_a_gpu_a_trained_tower_gives_the_same_in_fp32(on_ranks, tmp_path):
    case = Case("gemma3", "model.train_vision=all")
    on_ranks(1, torch.device("cuda", 0), run_on, case.words(tmp_path, "device=cuda", "train.compile=false"))
    assert_as_plain(case, tmp_path)


@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_defaults_of_a_gpu_follow_it_within_rounding(on_ranks, tmp_path, kind):
    case, device = Case("qwen2_5_vl", LORA), torch.device("cuda", 0) if kind == "cuda" else CPU
    defaults = f"device={device.type}", "train.precision=bf16", "train.compile=true", "swap=auto"
    defaults += ("train.micro_batch_size=3",)  # which leaves few shapes to compile
    on_ranks(1, device, run_on, case.words(tmp_path, *defaults))
    assert_as_plain(case, tmp_path, tolerance=3e-2, exports=False)
