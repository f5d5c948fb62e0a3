"""Escapes control characters, so that text from a user's files cannot send commands to the terminal."""

import re

# Control codes, line separators, and marks that reorder text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Returns `text` with its control characters written as Python escapes, except those in `keep`."""

    def escaped(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else ascii(character)[1:-1]  # without the quotation marks

    return _CONTROLS.sub(escaped, text)
