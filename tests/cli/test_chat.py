"""`headrace chat`, with its input from a pipe."""

import io
import json
import logging
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from framework.cli import chat
from framework.engine.engine import Engine
from framework.errors import HeadraceError
from framework.report.printable import printable
from tests.job.test_samples import greedy, job_words, save_base
from tests.support.launching import LAUNCH, run_here, stored

END = "<|end of text|>"


@pytest.fixture
def talk(monkeypatch, capsys):
    """`talk(input, *words)` gives what the command prints."""
    monkeypatch.setattr("framework.distributed.machine.run_on", lambda cores, threads: None)
    monkeypatch.setattr(chat, "importing", io.StringIO)  # or the tests' garbage would be frozen

    def run(given, *words):
        data = given.encode() if isinstance(given, str) else given
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        capsys.readouterr()
        chat.main(["device=cpu", "train.precision=fp32", "--max-new-tokens", "5", *map(str, words)])
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished LoRA run, which has both exports and a checkpoint."""
    folder = tmp_path_factory.mktemp("chat")
    more = ["report.prompts=[]", "lora.rank=2", "optimizer.lr=2e-2", "checkpoint.every=2", "device=cpu"]
    return run_here([*job_words(folder), *more, f"output_dir={folder}/run"])


def expected(folder, messages, text="", **options):
    """transformers' replies, with the whole conversation before each."""
    lines = ""
    for message in messages:
        text += f"u:{message};a:"
        [(reply, _)] = greedy(folder, [text], most=5, **options)
        text += reply + END
        lines += printable(reply, keep="\n\t") + "\n"
    return lines


def test_a_run_and_its_adapter_alone_reply_as_transformers_does(run, talk, tmp_path, device):
    wanted = expected(run / "model", ["Hi", "And you?"], "s:Be brief;", device=device)
    assert wanted != expected(run.parent / "base", ["Hi", "And you?"], "s:Be brief;")
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    for folder in (run, tmp_path / "run"):
        assert talk("Hi\n\nAnd you?", folder, "--system", "Be brief", f"device={device.type}") == wanted


def test_fp16_replies_as_fp32_does_and_says_when_it_overflows(run, talk, tmp_path, warnings_logged):
    assert talk("Hi\n", run, "train.precision=fp16") == expected(run / "model", ["Hi"])
    assert not any("too large for fp16" in warning for warning in warnings_logged())
    base = save_base(tmp_path)
    weights = {name: 300 * weight / weight.abs().max() for name, weight in stored(base).items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    talk("Hi\n", base, "train.precision=fp16")
    assert any("too large for fp16" in warning for warning in warnings_logged())


def test_weights_beyond_the_budget_are_streamed(talk, tmp_path, caplog):
    caplog.set_level(logging.INFO, "framework")
    base = save_base(tmp_path, num_hidden_layers=8, intermediate_size=256)
    assert talk("Hi\n", base, "swap.gpu_memory=900KiB") == expected(base, ["Hi"])
    assert "of weights stay on the CPU, and " in caplog.text and "0 B of weights" not in caplog.text


@pytest.mark.gpu
def test_a_model_larger_than_the_gpus_budget_replies_within_it(talk, tmp_path, caplog):
    caplog.set_level(logging.INFO, "framework")
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "head_dim": 256, "num_hidden_layers": 12}
    base = save_base(tmp_path, **sizes, initializer_range=0.05)  # 1.3 GiB in fp32
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    budget = torch.cuda.memory_reserved() + (1400 << 20)
    found = talk("Hi\nAnd you?\n", base, "device=cuda", f"swap.gpu_memory={budget >> 20}MiB")
    assert torch.cuda.max_memory_reserved() <= budget and "are streamed for each token" in caplog.text
    assert found == expected(base, ["Hi", "And you?"], device="cuda")


def test_a_later_turn_reads_only_its_own_tokens(talk, tmp_path, monkeypatch):
    base, lengths, find = save_base(tmp_path, eos_token_id=list(range(257))), [], Engine.find

    def noting(engine, batches, *others):
        lengths.append(batches[0].input_ids.shape[1])
        return find(engine, batches, *others)

    monkeypatch.setattr(Engine, "find", noting)
    assert talk("Hi\nSo\n", base) == "\n\n"
    assert lengths == [len("u:Hi;a:"), 1 + len("u:So;a:")]


def test_a_model_without_a_template_continues_each_line_however_the_input_is_encoded(talk, tmp_path):
    base = save_base(tmp_path, template=None)
    wanted = "".join(printable(text, keep="\n\t") + "\n" for text, _ in greedy(base, ["café", "b"], most=5))
    for encoding in ("utf-8-sig", "utf-16"):
        assert talk("café\r\nb\r\n".encode(encoding), base) == wanted
    with pytest.raises(HeadraceError, match=r"Line 1 of the input: .* not UTF-8"):
        talk("café".encode("cp1252"), base)
    with pytest.raises(HeadraceError, match="--system needs a chat template"):
        talk("", base, "--system", "Be brief")


def test_the_oldest_turns_are_forgotten_where_the_model_has_no_room(talk, tmp_path, warnings_logged):
    base, long = save_base(tmp_path, "gpt2", tie_word_embeddings=False), "x" * 45
    assert talk(f"Hello\n{long}\n", base) == expected(base, ["Hello"]) + expected(base, [long])
    assert warnings_logged() == ["The model takes 64 tokens in all, so the oldest turns are forgotten."]
    with pytest.raises(HeadraceError, match="makes 95 tokens, but this model takes 64"):
        talk(2 * long, base)


def test_a_temperature_draws_among_the_tokens_that_the_generation_config_allows(talk, tmp_path):
    base = save_base(tmp_path)
    wanted = expected(base, ["Hi", "So"])
    assert talk("Hi\nSo", base, "--temperature", 5) != wanted
    (base / "generation_config.json").write_text('{"eos_token_id": 256, "do_sample": true, "top_k": 1}')
    assert talk("Hi\nSo", base, "--temperature", 5) == wanted


def test_what_cannot_be_talked_to_gets_its_remedy(run, talk, tmp_path):
    def refused(message, *words):
        with pytest.raises(HeadraceError, match=message):
            talk("Hi", *words)

    refused("is not a run, a model or an adapter", tmp_path)
    refused("There is no model folder", tmp_path / "nothing")
    refused("Give one run")
    refused("has no key lora.rank", run, "lora.rank=2")
    refused("is a checkpoint. Write its model with `headrace export", next((run / "checkpoints").glob("step-*")))
    unfinished = shutil.copytree(run, tmp_path / "run")
    for name in ("model", "adapter"):
        (unfinished / name).rename(tmp_path / name)
    refused(f"`headrace export {unfinished} FOLDER`", unfinished)
    settings = tmp_path / "adapter/adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": "/gone/base"}))
    refused("there is no folder /gone/base. Give its place as model.path", tmp_path / "adapter")
    assert talk("Hi", tmp_path / "adapter", f"model.path={run.parent}/base") == expected(run / "model", ["Hi"])


@pytest.mark.slow
def test_at_a_terminal_it_prompts_and_ends_cleanly_at_ctrl_c(run):
    ours, theirs = pty.openpty()
    command = [sys.executable, LAUNCH, "chat", run, "device=cpu", "--max-new-tokens", "5"]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.write(ours, b"Hi\n")
        wanted = f"> {expected(run / 'model', ['Hi'])}> ".encode()
        found = process.stdout.read(len(wanted))
        process.send_signal(signal.SIGINT)
        os.write(ours, b"\n")  # a signal that comes just before the read begins does not end it
        errors = process.communicate(timeout=60)[1]
    os.close(ours), os.close(theirs)
    assert (found, process.returncode) == (wanted, 0) and b"Traceback" not in errors


@pytest.mark.slow
def test_an_adapter_with_new_tokens_on_a_quantized_base_replies_as_its_merged_model(talk, tmp_path):
    words = job_words(tmp_path, hidden_size=64, intermediate_size=64, head_dim=16)
    more = "lora.rank=2 lora.dora=true lora.train=[norm] model.quantize=nf4 optimizer.lr=2e-2 device=cpu"
    run = run_here([*words, *more.split(), 'model.add_tokens=["<new>"]', f"output_dir={tmp_path}/run"])
    assert talk("Hi <new>\nSo", run / "adapter") == expected(run / "model", ["Hi <new>", "So"])
