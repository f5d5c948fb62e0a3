"""Tiny processors in the styles of seven families of models that read images. They need no network and no torchvision.

`save_processor(family, folder)` writes the files of one, and `toy_processor(family)` is the same as an object. All have
a token for each byte, under 300 in all. Their sizes, for a model's config to match:

| Family | Image | Patch | Tokens for an image |
|---|---|---|---|
| qwen2_5_vl, qwen3_5 | 64 to 1,024 pixels | 4, merged 2 x 2, temporal 2 | 1 to 16 |
| gemma3 | 16 x 16 | any | 4 |
| gemma4 | up to 280 patches | 2, pooled 2 x 2 | up to 70 |
| llava | 16 x 16 | 4, and CLIP's class token is dropped | 16 |
| idefics3 | up to 4 tiles of 16 x 16, and the whole | 4, scale factor 2 | 4 for each tile |
| mllama | up to 4 tiles of 16 x 16 | any | 1 |
"""

import json
from typing import NamedTuple

import numpy as np
import tokenizers
import transformers
from PIL import Image

from framework.model.hf.vocabulary.tokenizer import byte_tokenizer


class Family(NamedTuple):
    processor: str
    image_processor: str
    image_settings: dict
    template: str
    named: dict  # the tokenizer's named special tokens
    others: tuple = ()  # its other special tokens
    settings: dict = {}  # noqa: RUF012
    adds_bos: bool = False


def _template(start, header, image, end, prompt, text="{{ text }}"):
    words = "{% set text = SOURCE %}" + text
    parts = "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}"
    parts += words.replace("SOURCE", "part.text") + "{% endif %}{% endfor %}"
    content = "{% if m.content is string %}" + words.replace("SOURCE", "m.content") + "{% else %}" + parts
    turns = "{% for m in messages %}" + header + content + "{% endif %}" + end + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def _qwen(processor, thought=""):
    header = "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}" + thought + "{% endif %}"
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(
        processor,
        "Qwen2VLImageProcessor",
        {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1024}},
        _template("", header, image, "<|im_end|>\n", "<|im_start|>assistant\n" + thought),
        {"eos_token": "<|im_end|>"},
        ("<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    )


def _gemma(start, image, end):
    header = start + "{{ 'model' if m.role == 'assistant' else m.role }}\n"
    return _template("{{ bos_token }}", header, image, end + "\n", start + "model\n", "{{ text | trim }}")


# It reads only lists of parts, puts a message's images first, and leaves the BOS to the tokenizer.
_LLAVA = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_IDEFICS = "{{ m.role | capitalize }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
_LLAMA = "<|start_header_id|>{{ ROLE }}<|end_header_id|>\n\n"
_SQUARE = {"height": 16, "width": 16}

FAMILIES = {
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor"),
    "qwen3_5": _qwen("Qwen3VLProcessor", "<think>\n\n</think>\n\n"),
    "gemma3": Family(
        "Gemma3Processor",
        "Gemma3ImageProcessor",
        {"size": _SQUARE},
        _gemma("<start_of_turn>", "<start_of_image>", "<end_of_turn>"),
        {
            "bos_token": "<bos>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        ("<start_of_turn>", "<end_of_turn>"),
        {"image_seq_length": 4},
        adds_bos=True,
    ),
    "gemma4": Family(
        "Gemma4Processor",
        "Gemma4ImageProcessor",
        {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        _gemma("<|turn>", "<|image|>", "<turn|>"),
        {
            "bos_token": "<bos>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
            "audio_token": "<|audio|>",
        },
        ("<|turn>", "<turn|>", "<|video|>"),
        {"image_seq_length": 70},
    ),
    "llava": Family(
        "LlavaProcessor",
        "CLIPImageProcessor",
        {"size": {"shortest_edge": 16}, "crop_size": _SQUARE},
        _LLAVA,
        {"bos_token": "<s>", "eos_token": "</s>", "image_token": "<image>"},
        settings={"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        adds_bos=True,
    ),
    "idefics3": Family(
        "Idefics3Processor",
        "Idefics3ImageProcessor",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        _template("{{ bos_token }}", _IDEFICS, "<image>", "<end_of_utterance>\n", "Assistant:"),
        {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>"},
        ("<fake_token_around_image>", "<image>", "<global-img>", *(f"<row_{a}_col_{b}>" for a in "12" for b in "12")),
        {"image_seq_len": 4},
    ),
    "mllama": Family(
        "MllamaProcessor",
        "MllamaImageProcessor",
        {"size": _SQUARE, "max_image_tiles": 4},
        _template(
            "{{ bos_token }}",
            _LLAMA.replace("ROLE", "m.role"),
            "<|image|>",
            "<|eot_id|>",
            _LLAMA.replace("ROLE", "'assistant'"),
        ),
        {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
        ("<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|image|>"),  # the image's is the last
        adds_bos=True,
    ),
}


def toy_tokenizer(family):
    """Its padding token is 256. `convert_tokens_to_ids` gives the ids for a model's config."""
    style = FAMILIES[family]
    core = byte_tokenizer().backend_tokenizer
    core.add_special_tokens([*style.named.values(), *style.others])
    if style.adds_bos:
        bos = style.named["bos_token"]
        marks = [(bos, core.token_to_id(bos))]
        core.post_processor = tokenizers.processors.TemplateProcessing(single=f"{bos} $A", special_tokens=marks)
    usual = {key: token for key, token in style.named.items() if key in ("bos_token", "eos_token")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        **{"eos_token": "<|end of text|>", "pad_token": "<|end of text|>"} | usual,
        extra_special_tokens={key: token for key, token in style.named.items() if key not in usual},
        model_input_names=["input_ids", "attention_mask"],
        chat_template=style.template,
    )


def toy_processor(family, **image_settings):
    """transformers' own processor, with no part for sound or video. It uses none of Headrace's code for images."""
    style = FAMILIES[family]
    kind = getattr(transformers, style.processor)
    suffix = "" if transformers.utils.is_torchvision_available() else "Pil"
    images = getattr(transformers, style.image_processor + suffix)(**style.image_settings | image_settings)
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": toy_tokenizer(family)}
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**parts, chat_template=style.template, **style.settings)


def save_processor(family, folder, **image_settings):
    """Writes the tokenizer and the processor into a model's folder, in the files that published models have."""
    style = FAMILIES[family]
    toy_tokenizer(family).save_pretrained(folder)
    images = {"image_processor_type": style.image_processor, **style.image_settings, **image_settings}
    for name, values in (("preprocessor_config.json", images), ("processor_config.json", style.settings)):
        (folder / name).write_text(json.dumps({"processor_class": style.processor} | values))
    return folder


def noise(seed, size=(24, 16)):
    """An RGB image of that width and height."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def write_image_rows(folder, counts=(0, 1, 2)):
    """Writes rows.jsonl, with a chat for each count of images, and the images in several sizes. Returns its path."""
    folder.mkdir(exist_ok=True)
    sizes, rows = [(24, 16), (16, 40), (33, 33)], []
    for at, count in enumerate(counts):
        names = [f"{at}-{number}.png" for number in range(count)]
        for number, name in enumerate(names):
            noise(10 * at + number, sizes[(at + number) % 3]).save(folder / name)
        request = [part for _ in names for part in ({"type": "image"}, {"type": "text", "text": "and"})]
        request = [*request[:-1], {"type": "text", "text": f"Row {at}?"}]
        reply = [{"type": "text", "text": f"It has {count}."}]
        messages = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        rows.append({"messages": messages, "images": names})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def own_inputs(processor, path, numbers):
    """What the processor gives for those rows of a file from `write_image_rows`, as one batch padded on the right."""
    rows = [json.loads(path.read_text().splitlines()[number]) for number in numbers]
    texts = [processor.apply_chat_template(row["messages"]) for row in rows]
    images = [[Image.open(path.parent / name).convert("RGB") for name in row["images"]] for row in rows]
    has_bos = texts[0].startswith(processor.tokenizer.bos_token or "\0")  # as `apply_chat_template` decides it
    settings = {"add_special_tokens": not has_bos, "padding": True, "padding_side": "right", "return_tensors": "pt"}
    return processor(text=texts, images=images if any(images) else None, **settings)
