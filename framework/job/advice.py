"""Says what to give in place of a config key that does not exist."""

import difflib


def unknown_key(key: str, known: list[str]) -> str:
    """Returns the error for `key`, with the nearest of the `known` ones."""
    same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"There is no key {key}. Did you mean {difflib.get_close_matches(key, same_name or known, 1, 0)[0]}?"
