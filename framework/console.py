"""Lines for the user, who may have stopped reading."""

import os
from typing import TextIO


def write_line(stream: TextIO, text: str) -> None:
    """A closed pipe must not end a run. One write keeps the lines of several ranks whole."""
    try:
        stream.write(f"{text}\n")
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
