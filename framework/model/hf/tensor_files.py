"""Looks into a model's safetensors files: what their headers say, and many tensors at one opening."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.errors import HeadraceError, first_line

TensorReader = Callable[[str], Tensor]


class TensorHeader(NamedTuple):
    """What a file says of a tensor."""

    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it, such as BF16


def read_headers(files: Sequence[Path]) -> dict[str, TensorHeader]:
    """Returns the header of each stored tensor, by its key."""
    headers = {}
    for path in files:
        try:
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118
                    entry = file.get_slice(key)
                    headers[key] = TensorHeader(path, tuple(entry.get_shape()), entry.get_dtype())
        except (SafetensorError, OSError) as error:
            raise HeadraceError(f"{path} is damaged, or is not a safetensors file: {first_line(error)}") from error
    return headers


@contextlib.contextmanager
def tensor_reader(headers: dict[str, TensorHeader]) -> Iterator[TensorReader]:
    """Gives a function that reads a tensor by its key. It opens each file once, since that parses a whole header."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened(path: Path) -> Any:
            return stack.enter_context(safe_open(path, framework="pt"))

        yield lambda key: opened(headers[key].file).get_tensor(key)
