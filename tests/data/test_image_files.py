"""How images are decoded, and which ones are refused."""

import os
import socket
import sys

import numpy as np
import pytest
from PIL import Image

from framework.data.images import files
from framework.errors import HeadraceError
from tests.data.images import Model, asking, saved
from tests.data.support import chat, write
from tests.support.processors import noise

RED = Image.new("RGB", (8, 8), "red")


def decoded(content):
    return np.asarray(files.load_image(files.inspect_image(content, "")[0]))


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (8, 8), (0, 51))), (204, 204, 204)),
        (saved(Image.new("L", (8, 8), 70)), (70, 70, 70)),
        (saved(Image.new("I;16", (8, 8), 70 * 257)), (70, 70, 70)),
        (saved(Image.new("1", (8, 8), 1)), (255, 255, 255)),
        (saved(RED.quantize(2)), (255, 0, 0)),
        (saved(RED.quantize(2), transparency=0), (255, 255, 255)),
        (saved(RED.convert("CMYK"), "JPEG"), (255, 0, 0)),
        (saved(RED, "WEBP", lossless=True), (255, 0, 0)),
        (saved(RED, "GIF", save_all=True, append_images=[Image.new("RGB", (8, 8), "blue")]), (255, 0, 0)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(content, colour):
    assert np.array_equal(decoded(content), np.full((8, 8, 3), colour))


def test_exif_rotation_is_applied():
    exif, upright = Image.Exif(), noise(0, (24, 8))
    exif[0x0112] = 6  # to be turned clockwise
    content = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(decoded(content), upright)
    assert files.inspect_image(content, "")[0][4:6] == (24, 8)


def test_a_path_may_be_spelt_as_other_systems_and_tools_do(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my 猫").mkdir()
    RED.save(file := tmp_path / "my 猫/a.png")
    for given in ("my 猫/a.png", "my 猫\\a.png", "~/my 猫/a.png", f"file://{file}", file.as_uri()):
        assert files.inspect_image(given, str(tmp_path))[0].path == str(file)
    RED.save(accented := tmp_path / "\xe9.png")
    assert files.inspect_image(" e\u0301.png", str(tmp_path))[0].path == str(accented)
    RED.save(literal := tmp_path / "my 猫\\a.png")
    assert files.inspect_image(literal.name, str(tmp_path))[0].path == str(literal)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("images") / "model")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asking("<image>", ["gone.png"]), r"gone\.png' does not exist.*data\.image_folder"),
        (asking("<image>", ["half.png"]), r"half\.png' is broken"),
        (asking("<image>", ["empty.png"]), r"empty\.png' is empty"),
        (asking("<image>", ["deep.tif"]), "has 32-bit or signed pixels"),
        (asking("<image>", ["C:\\me\\a.png"]), "is on a Windows drive"),
        (asking("What?", [{"file": "a.png"}]), "needs `path` or `bytes`, and this one is {'file'"),
        (asking([{"type": "image", "path": "a.png"}, "<image>"], []), "has an <image> mark, but no image for it"),
        (asking([{"image": "a.png"}], []), "a part with no `type`"),
        (asking("<image>", ["a.jsonl"]), "in none of the formats JPEG, PNG"),
        (asking("<image>", ["pipe"]), "is not a regular file"),
        (asking("<image>", ["huge.png"]), "is 9,000 x 8,000, but an image may have 67,108,864 pixels"),
        (asking("<image>", ["long.png"]), "larger than 64 MiB"),
        (asking("<image>", ["thin.png"]), "processor refuses images of 900 x 1 pixels"),
        (asking([{"type": "image", "max_pixels": 9}], []), "an image part has 'max_pixels', which is not read"),
        (asking("<image>", [["a.png"]]), "must be a path or bytes"),
        (asking("<image>", ["data:image/png;base64,A"]), "not valid base64"),
        (asking("<image>" * 257, ["a.png"] * 257), "may have 256 images"),
        (asking("<image><image>", ["a.png"]), "lists 1 image, but its <image> marks and image parts ask for 2"),
        (asking([{"type": "image"}], ["a.png"] * 2), "lists 2 images, but .* ask for 1"),
        (asking("<image>", []), "has an <image> mark, but no image"),
        (asking("Draw.", ["a.png"], "<image>"), "a reply has an image"),
        (asking("<image><|video_pad|>", ["a.png"]), r"the text has <\|video_pad\|>"),
        (asking("<image><|image_pad|>", ["a.png"]), r"the text has <\|image_pad\|>"),
        ({"text": "<|image_pad|>"}, r"the text has <\|image_pad\|>"),
        ({"text": "<image>", "images": ["a.png"]}, "'images' holds images .* beside a chat"),
        (asking("<image><video>", ["a.png"]) | {"videos": ["a.mp4"]}, "'videos' holds video"),
        (asking("<audio>", []) | {"audios": ["a.wav"]}, "'audios' holds sound"),
        ({"messages": chat([{"type": "image", "path": "a.png"}, {"type": "audio"}], "a")}, "part of type 'audio'"),
    ],
)
def test_a_bad_row_is_refused_by_file_and_line(tmp_path, model, record, message):
    RED.save(tmp_path / "a.png")
    name = str(record.get("images"))
    (tmp_path / "half.png").write_bytes(saved(noise(0))[:600])
    Image.new("1", (9000, 8000) if "huge" in name else (1, 1)).save(tmp_path / "huge.png")
    Image.new("L", (900, 1)).save(tmp_path / "thin.png")
    Image.new("I", (8, 8), 200).save(tmp_path / "deep.tif")
    (tmp_path / "empty.png").touch()
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "long.png").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(HeadraceError, match=rf"a\.jsonl, line 2: .*{message}"):
        model.corpus(write(tmp_path, [asking("<image>", ["a.png"]), record]))


def test_a_url_is_refused_and_not_fetched(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        for record in (asking("<image>", [url]), asking([{"type": "image_url", "image_url": {"url": url}}], [])):
            with pytest.raises(HeadraceError, match=r"line 1: .* is a URL, and none is fetched"):
                model.corpus(write(tmp_path, [record]))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_only_images_need_pillow_and_the_processors_files(tmp_path, monkeypatch):
    model = Model(tmp_path / "model")
    for file in (tmp_path / "model").glob("*processor_config.json"):
        file.unlink()
    with pytest.raises(HeadraceError, match=r"has no preprocessor_config\.json"):
        model.corpus(write(tmp_path, [asking("<image>", ["a.png"])]))
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(HeadraceError, match="pip install pillow"):
        model.corpus(tmp_path / "a.jsonl")
    assert len(model.corpus(write(tmp_path, [asking("<image>", [])])).train) == 1
