"""Draws shapes that have made-up names, for shapes.yaml to learn, and asks the trained model to name new drawings.

python examples/shapes.py draw runs/drawings
headrace examples/shapes.yaml output_dir=runs/shapes
python examples/shapes.py ask runs/shapes/model
"""

import argparse
import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "What shape is this?"
NAMES = {"circle": "wug", "triangle": "dax", "square": "blicket", "star": "toma"}
SIDE = 256  # pixels


def drawing(shape: str, chance: random.Random) -> Image.Image:
    """Draws a shape in a random colour, size and place, and at a random angle."""
    radius = chance.uniform(0.25, 0.42) * SIDE
    x, y = (chance.uniform(radius, SIDE - radius) for _ in "xy")
    corners, turn = {"circle": 90, "triangle": 3, "square": 4, "star": 10}[shape], chance.uniform(0, math.tau)
    points = []
    for corner in range(corners):
        reach = radius * (0.4 if shape == "star" and corner % 2 else 1)
        angle = turn + math.tau * corner / corners
        points.append((x + reach * math.cos(angle), y + reach * math.sin(angle)))
    image = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).polygon(points, fill=tuple(chance.randrange(200) for _ in "rgb"))
    return image


def draw(folder: Path, count: int = 160) -> None:
    """Writes drawings, and rows.jsonl with a chat about each."""
    folder.mkdir(parents=True, exist_ok=True)
    chance, lines = random.Random(0), []
    for number in range(count):
        shape = list(NAMES)[number % len(NAMES)]
        drawing(shape, chance).save(folder / f"{number}.png")
        request = {"role": "user", "content": f"<image>{QUESTION}"}
        reply = {"role": "assistant", "content": f"A {NAMES[shape]}."}
        lines.append(json.dumps({"messages": [request, reply], "images": [f"{number}.png"]}) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    print(f"Wrote {count} drawings, and {folder / 'rows.jsonl'}")


def ask(folder: Path, count: int = 40) -> float:
    """Shows a model new drawings, in plain transformers. Returns the share that it names rightly."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    chance, right = random.Random(1), 0
    for number in range(count):
        shape = list(NAMES)[number % len(NAMES)]
        parts = [{"type": "image", "image": drawing(shape, chance)}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answer = processor.decode(tokens, skip_special_tokens=True).strip()
        right += answer == f"A {NAMES[shape]}."
        print(f"{shape:>8}: {answer}")
    print(f"{right} of {count} are right")
    return right / count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["draw", "ask"])
    parser.add_argument("folder", type=Path, help="for the drawings, or of the model")
    arguments = parser.parse_args()
    (draw if arguments.action == "draw" else ask)(arguments.folder)
