"""Finds, checks and decodes an image that a row gives as a path or as bytes."""

import base64
import hashlib
import io
import os
import re
import stat
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from framework.data.reading.values import is_blank, parsed
from framework.data.rows import StoredImage
from framework.errors import HeadraceError, first_line, require

MAX_BYTES = 64 << 20  # of an image's file
MAX_PIXELS = 8192 * 8192
# Pillow knows more, but opens some of them, such as EPS, by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

_ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DRIVE = re.compile(r"[a-z]:[/\\]", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]{24}")  # the starts of JPEG, PNG, GIF and WebP
_ENCODED_KEYS = ("bytes", "base64", "data")
_OTHER_KEYS = ("image", "image_url", "source", "path", "url", "value", "content")


def given_in(value: Any) -> str | bytes | None:
    """Returns the path or the bytes in any of the ways that rows write an image, or None if the value has neither."""
    if isinstance(value, dict):
        key = next((key for key in _ENCODED_KEYS + _OTHER_KEYS if not is_blank(value.get(key))), None)
        if key in _ENCODED_KEYS and isinstance(value[key], str):
            return _from_base64(value[key])
        return given_in(value[key]) if key else None
    if isinstance(value, str) and (_DATA_URL.match(value) or _BASE64.match(value)):
        return _from_base64(value)
    if is_blank(value):
        return None
    require(isinstance(value, str | bytes), f"an image must be a path or bytes, and not {value!r:.40}")
    return value


def listed_in(field: Any) -> list[str | bytes]:
    """Returns the paths and bytes in a row's `images`, which may be one image or a list. Blanks are left out."""
    values = parsed(field)
    images = []
    for value in values if isinstance(values, list) else [values]:
        if image := given_in(value):
            images.append(image)
        else:
            require(is_blank(value), f"an image needs `path` or `bytes`, and this one is {value!r:.80}")
    return images


def inspect_image(given: str | bytes, folder: str) -> tuple[StoredImage, bool]:
    """Decodes an image once, to be sure that it can be. Returns what a row keeps of it, and whether it is animated."""
    if isinstance(given, bytes):
        path, content, stamp = None, given, []
    else:
        path = _path_of(given, folder)
        stamp = stamp_of(path)
        content = _read(path)
    image, is_animated = _decoded(content, _name(path))
    return StoredImage(path, b"" if path else content, _digest(content), stamp, *image.size), is_animated


def load_image(stored: StoredImage) -> Any:
    """Returns a row's image as upright RGB. It refuses a file that is no longer the one which was tokenised."""
    content = _read(stored.path) if stored.path else bytes(stored.content)
    require(_digest(content) == stored.digest, f"{_name(stored.path)} has changed since the run began")
    return _decoded(content, _name(stored.path))[0]


def stamp_of(path: str) -> list[int]:
    """Returns facts that change when a file does. They are empty if it is missing."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _path_of(given: str, folder: str) -> str:
    """Returns the file that a row names. It may do so with `~`, with Windows' backslashes, or as Qwen's `file:///`."""
    if given.startswith("file:///"):
        return unquote(given.removeprefix("file://"))
    require(not _ADDRESS.match(given), f"{given[:200]!r} is a URL, and none is fetched. Give the path of a file.")
    as_written = os.path.join(folder, given)
    if os.path.lexists(as_written):
        return as_written
    require(not _DRIVE.match(given), f"{given[:200]!r} is on a Windows drive. Give its path from the data's folder.")
    plain = os.path.expanduser(given.strip().replace("\\", "/"))
    # macOS opens a name whether its accents are composed or not, and Linux does not.
    paths = [os.path.join(folder, name) for name in (plain, normalize("NFC", plain), normalize("NFD", plain))]
    return next(filter(os.path.lexists, paths), paths[0])


def _name(path: str | None) -> str:
    return f"the image {path[:300]!r}" if path else "an embedded image"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(_DATA_URL.sub("", text, count=1))
    except ValueError as error:
        raise HeadraceError(f"an embedded image is not valid base64: {first_line(error)}") from None


def _read(path: str) -> bytes:
    try:
        require(stat.S_ISREG(os.stat(path).st_mode), f"{_name(path)} is not a regular file")
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        advice = "Paths start at the data file's folder, or at data.image_folder."
        raise HeadraceError(f"{_name(path)} does not exist. {advice}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise HeadraceError(f"{_name(path)} cannot be read: {cause}") from None


def _decoded(content: bytes, name: str) -> tuple[Any, bool]:
    """Returns the image as a viewer shows it on a white page, and whether it has further frames."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    require(content, f"{name} is empty")
    require(len(content) <= MAX_BYTES, f"{name} is larger than {MAX_BYTES >> 20} MiB, which is the limit")
    limit = f"an image may have {MAX_PIXELS:,} pixels. Scale it down."
    try:
        Image.init()
        file = Image.open(io.BytesIO(content), formats=[each for each in FORMATS if each in Image.OPEN])
        require(file.width * file.height <= MAX_PIXELS, f"{name} is {file.width:,} x {file.height:,}, but {limit}")
        # Many cameras add a preview to a JPEG, which makes it an MPO.
        is_animated = file.format != "MPO" and getattr(file, "is_animated", False)
        image = ImageOps.exif_transpose(file)
        is_deep = image.mode == "F" or (image.mode, file.format) == ("I", "TIFF")  # other formats mean 16 bits by I
        require(not is_deep, f"{name} has 32-bit or signed pixels, of no known range. Save it with 8 or 16 bits.")
        if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB"), is_animated
    except HeadraceError:
        raise
    except Image.DecompressionBombError:
        raise HeadraceError(f"{name} is too large, since {limit}") from None
    except UnidentifiedImageError:
        raise HeadraceError(f"{name} is broken, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has its own
        raise HeadraceError(f"{name} is broken: {first_line(error)}") from error
