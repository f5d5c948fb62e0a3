import copy
import gc
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import framework

ROOT = Path(__file__).parents[2]


def llama(width, tied=False):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=tied, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, ids):
    return model.generate(ids.to(model.device), max_new_tokens=6, do_sample=False).tolist()


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_generating_through_the_ring_gives_the_same_tokens(device, tied, planned):
    model, ids = llama(32, tied), torch.randint(64, (1, 5))
    expected = generate(copy.deepcopy(model).to(device), ids)
    with framework.stream(model, ids if planned else None, device=device, gpu_memory=size_of(model) // 3) as streamed:
        assert (model.device, streamed.plan.slots) == (device, 3)
        assert generate(model, ids) == generate(model, ids) == expected


def test_an_encoder_that_generate_calls_by_itself_loads_too(device):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=2, decoder_start_token_id=0)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(64, (1, 5))
    expected = generate(copy.deepcopy(model).to(device), ids)
    with framework.stream(model, device=device, gpu_memory=size_of(model) // 2):
        assert generate(model, ids) == expected


def with_peak(work):
    """In bytes asked for, since the allocator rounds its blocks up."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return work(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.gpu
@pytest.mark.parametrize("planned", [False, True])
def test_a_model_four_times_the_budget_generates_within_it(planned):
    model, ids = llama(1024), torch.randint(64, (1, 5))
    budget, reference = size_of(model) // 4, copy.deepcopy(model).cuda()
    generate(reference, ids)  # cuBLAS takes its workspace
    expected, activations = with_peak(lambda: generate(reference, ids))

    def streamed_tokens():
        before = torch.cuda.memory_allocated()
        with framework.stream(model, ids if planned else None, gpu_memory=budget) as streamed:
            tokens = generate(model, ids)
            streamed.clear()
            gc.collect()
            assert torch.cuda.memory_allocated() == before
        return tokens

    tokens, peak = with_peak(streamed_tokens)
    assert tokens == expected
    assert budget // 2 < peak <= budget + activations


def test_the_example_continues_a_prompt(device, tmp_path, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = llama(32)
    model.save_pretrained(tmp_path)
    options = ["--device", str(device), "--gpu-memory", "64KiB", "--tokens", "6"]
    runpy.run_path(str(ROOT / "examples/cold_start.py"))["main"]([str(tmp_path), "w5 w9", *options])
    lines = capsys.readouterr().out.splitlines()
    assert "ring of 3" in lines[0]
    assert lines[-1] == words.decode(generate(model.to(device), torch.tensor([[5, 9]]))[0])


def test_the_benchmark_finds_equal_outputs(device, capsys):
    main = runpy.run_path(str(ROOT / "benchmarks/cold_start.py"))["main"]
    assert main(["--toy", "--device", str(device), "--repeats", "1"]) == 0
    assert capsys.readouterr().out.count("| equal |") == 3
