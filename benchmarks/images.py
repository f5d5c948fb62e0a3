"""Times LoRA on Qwen3.5-9B's shape and vision tower, on rows of text and on rows with one 448 x 448 image each.

    python benchmarks/images.py [key=value ...]
    python benchmarks/images.py --toy        # a small model, which also runs on the CPU

The weights are random, and nothing is downloaded. Both kinds of rows are chats with the same numbers of tokens and of
targets. The images are JPEG files, which the job decodes and processes as it would any others.
"""

import argparse
import json
import string
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import transformers
from launching import hardware
from models import as_workload
from PIL import Image
from systems import Headrace
from workload import Workload

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.model.hf.vocabulary.tokenizer import byte_tokenizer

SIDE, PATCH, MERGE = 448, 16, 2
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304}
TOY_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
TOY_TEXT = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
TOY_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
MARKS = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}" + "".join(MARKS.values()) + "{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IMAGE_TOKENS = (SIDE // PATCH // MERGE) ** 2 + 2  # with the marks at its ends
_TEMPLATE_TOKENS = len("user\nassistant\n") + 4


def write_model(folder: Path, work: Workload, toy: bool) -> None:
    """Writes a config, a tokenizer with a token for each byte, and a processor in Qwen's style."""
    tokenizer = byte_tokenizer()
    others = ["<|im_start|>", "<|video_pad|>", *MARKS.values()]
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": others})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    marks = MARKS | {"video": "<|video_pad|>"}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    text = work.shape | (TOY_TEXT if toy else {}) | {"eos_token_id": tokenizer.eos_token_id}
    tower = (TOY_TOWER if toy else TOWER) | {"patch_size": PATCH, "out_hidden_size": text["hidden_size"]}
    transformers.Qwen3_5Config(text_config=text, vision_config=tower, **ids).save_pretrained(folder)
    processor = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    sizes = {"patch_size": PATCH, "merge_size": MERGE, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | sizes))


def write_chats(path: Path, work: Workload, with_images: bool) -> None:
    """Writes full rows. The request is an image, or text of as many tokens."""
    random = np.random.default_rng(0)

    def letters(count: int) -> str:
        return "".join(random.choice(list(string.ascii_letters), count))

    with path.open("w") as file:
        for number in range((work.steps + 1) * work.batch):
            request = "<image>" if with_images else letters(_IMAGE_TOKENS)
            reply = letters(work.length - _IMAGE_TOKENS - _TEMPLATE_TOKENS)
            row: dict[str, list] = {
                "messages": [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
            }
            if with_images:
                row["images"] = [f"{number}.jpg"]
                Image.fromarray(random.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(path.parent / row["images"][0])
            file.write(json.dumps(row) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="for both runs")
    parser.add_argument("--with-images", nargs="+", default=[], metavar="KEY=VALUE", help="such as lora.vision=true")
    parser.add_argument("--rows", nargs="+", choices=["text", "images"], default=["text", "images"])
    parser.add_argument("--steps", type=int, default=4, help="that are timed")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_intermixed_args()
    small = ["train.batch_size=4", "swap.gpu_memory=null"] * options.toy
    work = as_workload("qwen3_5_9b", [*small, *options.overrides], options.steps)
    work = replace(work, batch=4, length=256) if options.toy else work
    print(f"{hardware()}\n\n| Rows | Tokens in a step | tokens/s | Of the first | GPU (GiB) | Graphs after step 1 |")
    print("|---|---:|---:|---:|---:|---:|", flush=True)
    first = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder / "model", work, options.toy)
        for kind in options.rows:
            write_chats(folder / f"{kind}.jsonl", work, with_images=kind == "images")
            job = [f"model.path={folder / 'model'}", f"data.train={folder / kind}.jsonl"]
            timing = Headrace(kind, (*job, *options.with_images * (kind == "images"))).time(work)
            steps = timing.outcome.steps
            speed = sum(step["tokens"] for step in steps[work.warm_up :]) / sum(timing.seconds)
            first, graphs = first or speed, steps[-1].get("graphs", 0) - steps[0].get("graphs", 0)
            memory = f"{timing.gpu_gib:.1f}" if steps[0].get("gpu_bytes") else "-"
            cells = kind, f"{steps[-1]['tokens']:,}", f"{speed:,.0f}", f"{speed / first:.0%}", memory, graphs
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
