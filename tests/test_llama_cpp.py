"""The recipe that makes an assistant of a base model, at full size. Its export must answer and stop elsewhere too.

llama.cpp's programs must be on the PATH, as from conda-forge. Its converter is in its source, so LLAMA_CPP_SOURCE must
name a checkout. The converter needs sentencepiece.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.launching import ROOT, metrics, run_here

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
QUESTIONS = {"What does a baker do?": "bread", "What is a loom?": "thread"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistant")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        (folder / "examples").symlink_to(ROOT / "examples")
        yield run_here([f"output_dir={folder}/run"], ROOT / "examples/assistant.yaml")


def test_it_learns_to_stop_and_mlflow_sees_that(run):
    import mlflow

    evaluations = [line for line in metrics(run) if "samples" in line]
    best = min(evaluations, key=lambda line: line["eval_loss"])
    assert json.loads((run / "run.json").read_text())["best"] == best["step"]
    assert [[sample["stopped"] for sample in line["samples"]] for line in (evaluations[0], best)] == [
        [False, False],
        [True, True],
    ]
    (tracked,) = mlflow.search_runs(experiment_names=["headrace"], output_format="list")
    assert tracked.data.metrics["eval/loss/crafts"] == evaluations[-1]["eval_loss/crafts"]


@pytest.mark.parametrize(("question", "word"), QUESTIONS.items())
def test_the_export_answers_and_stops_in_transformers(run, question, word):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    reply = model.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    text = tokenizer.decode(reply)
    assert word in text and text.endswith("<|im_end|>") and len(reply) < 32, text


@pytest.mark.skipif(
    not (shutil.which("llama-completion") and os.environ.get("LLAMA_CPP_SOURCE")), reason="needs llama.cpp"
)
def test_the_export_answers_and_stops_in_llama_cpp(run):
    converter, gguf = Path(os.environ["LLAMA_CPP_SOURCE"]) / "convert_hf_to_gguf.py", run / "model.gguf"
    subprocess.run([sys.executable, converter, run / "model", "--outfile", gguf, "--outtype", "f16"], check=True)
    for question, word in QUESTIONS.items():
        options = "--jinja --conversation --single-turn --no-display-prompt --temp 0 --n-predict 64 --threads 1"
        command = ["llama-completion", "--model", gguf, "--prompt", question, *options.split()]
        text = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
        assert word in text and text.strip().endswith("[end of text]"), text
