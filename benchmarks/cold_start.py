"""Times one call of a model that starts in host memory: random fp32 weights, batch 1, no task head but ResNet's.

python benchmarks/cold_start.py                       # on a GPU
python benchmarks/cold_start.py --toy --device cpu    # a check of this script

A call lasts from the upload of its pinned inputs until the device is idle. Between calls, every variant's weights go
back to torch's allocator, whose cache is kept unless --empty-cache is given. Figures are medians of interleaved calls.
The bound is the larger of the resident latency and the planned variant's loaded bytes over the link's rate.
A shared CPU's speed can move by a third within a second, so the ratio to the bound is the median of each round's.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import framework
from framework import ops

MODELS = ("BERT-base", "GPT-2", "ResNet-50")
VARIANTS = ("Resident", "Load, then run", "Overlapped", "Planned", "cpu_offload")
WARM_UP = 1


@dataclass(frozen=True)
class Variant:
    call: Callable[..., Any]
    clear: Callable[[], object] = lambda: None


def build(name: str, toy: bool = False, length: int | None = None) -> tuple[nn.Module, dict[str, Tensor]]:
    torch.manual_seed(0)
    if name == "ResNet-50":
        sizes = {"embedding_size": 4, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]} if toy else {}
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
        return model.eval(), {"pixel_values": torch.randn(1, 3, *[32 if toy else 224] * 2)}
    sizes = {"hidden_size": 24, "num_hidden_layers": 2} if toy else {}
    if name == "BERT-base":
        model, usual = transformers.BertModel(transformers.BertConfig(**sizes)), 384
    else:
        model, usual = transformers.GPT2Model(transformers.GPT2Config(use_cache=False, **sizes)), 1024
    length = min(length or (8 if toy else usual), model.config.max_position_embeddings)
    return model.eval(), {"input_ids": torch.randint(model.config.vocab_size, (1, length))}


def load_then_run(model: nn.Module, device: torch.device) -> Variant:
    """What `to` does from pinned memory at its best: no walk over the modules, and no wait on the CPU."""
    pairs = [(tensor, ops.pinned_copy(tensor)) for tensor in itertools.chain(model.parameters(), model.buffers())]

    def call(**inputs: Tensor) -> Any:
        for tensor, home in pairs:
            tensor.data = home.to(device, non_blocking=True, copy=True)
        return model(**inputs)

    def clear() -> None:
        for tensor, home in pairs:
            tensor.data = home

    return Variant(call, clear)


def offloaded(model: nn.Module, device: torch.device) -> dict[str, Variant]:
    try:
        import accelerate
    except ImportError:
        print("accelerate is not installed, so cpu_offload is left out", file=sys.stderr)
        return {}
    return {"cpu_offload": Variant(accelerate.cpu_offload(model, execution_device=device))}


def seconds(work: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


def link_rate(device: torch.device, size: int) -> float:
    source, target = ops.pinned_empty((size,), torch.uint8), torch.empty(size, dtype=torch.uint8, device=device)
    return size / statistics.median(seconds(lambda: target.copy_(source, True), device)[0] for _ in range(7))


def race(
    variants: dict[str, Variant], inputs: dict[str, Tensor], options: argparse.Namespace, repeats: int
) -> tuple[dict[str, list[float]], list[str]]:
    """The latencies of each round, and the variants of which any output differed from the resident model's."""

    def call(variant: Variant) -> tuple[Tensor, ...]:
        uploaded = {key: value.to(options.device, non_blocking=True) for key, value in inputs.items()}
        return variant.call(**uploaded).to_tuple()

    expected, times, unequal = call(variants["Resident"]), {name: [] for name in variants}, set()
    for _ in range(WARM_UP + repeats):
        for name, variant in variants.items():
            # Each timed call follows one of its own kind, so none inherits a CPU cache that another has emptied.
            for _ in range(2):
                if options.empty_cache:
                    torch.cuda.empty_cache()
                elapsed, outputs = seconds(lambda variant=variant: call(variant), options.device)
                variant.clear()
            times[name].append(elapsed)
            if not all(torch.equal(*pair) for pair in zip(outputs, expected, strict=True)):
                unequal.add(name)
    return {name: samples[WARM_UP:] for name, samples in times.items()}, sorted(unequal)


def row(name: str, rate: float, options: argparse.Namespace) -> str:
    model, inputs = build(name, options.toy, options.length)
    device, inputs = options.device, {key: ops.pinned_copy(value) for key, value in inputs.items()}
    with framework.stream(copy.deepcopy(model), device=device) as overlapped:
        planning, planned = seconds(lambda: framework.stream(copy.deepcopy(model), inputs, device=device), device)
        print(f"{name}, planned in {planning:.1f} s. {planned.plan}", file=sys.stderr)
        variants = {
            "Load, then run": load_then_run(copy.deepcopy(model), device),
            "Overlapped": Variant(overlapped, overlapped.clear),
            "Planned": Variant(planned, planned.clear),
            "Resident": Variant(copy.deepcopy(model).to(device)),
        }
        with planned:
            times, unequal = race(variants, inputs, options, options.repeats)
    # Apart and less often, since it takes many times as long.
    slow, also = race({"Resident": variants["Resident"]} | offloaded(model, device), inputs, options, 3)
    times, unequal = slow | times, unequal + also
    loaded = planned.plan.loaded_bytes
    bounds = [max(resident, loaded / rate) for resident in times["Resident"]]
    ratio = statistics.median(own / bound for own, bound in zip(times["Planned"], bounds, strict=True))
    cells = [f"{statistics.median(times[variant]) * 1e3:.2f}" if variant in times else "-" for variant in VARIANTS]
    cells += [f"{loaded / 1e6:.0f}", f"{rate / 1e9:.1f}", f"{statistics.median(bounds) * 1e3:.2f}", f"{ratio:.2f}"]
    return f"| {name} | {' | '.join(cells)} | {'differ: ' + '; '.join(unequal) if unequal else 'equal'} |"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--length", type=int, help="in tokens; by default 384 for BERT and 1,024 for GPT-2")
    parser.add_argument("--repeats", type=int, default=61)
    parser.add_argument("--empty-cache", action="store_true", help="make every call pay for cudaMalloc")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args(argv)
    rate, failed = link_rate(options.device, 1 << (20 if options.toy else 28)), False
    hardware = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU"
    columns = [*VARIANTS, "Loaded MB", "Link GB/s", "Bound", "Planned / bound"]
    print(f"{hardware}, torch {torch.__version__}. Latencies in ms.\n")
    print(f"| Model | {' | '.join(columns)} | Outputs |\n|---|{'---:|' * len(columns)}---|")
    for name in options.models:
        try:
            with torch.no_grad():
                print(row(name, rate, options), flush=True)
        except Exception as error:
            traceback.print_exc()
            print(f"| {name} |{' - |' * len(columns)} failed: {type(error).__name__} |", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
