"""The optional packages, by the extra that installs each."""

import importlib.util

from framework.errors import require

EXTRAS = {"hub": "datasets", "lora": "peft", "parquet": "pyarrow"}


def require_extra(extra: str, purpose: str) -> None:
    """Imports nothing, since these take seconds."""
    spec = importlib.util.find_spec(EXTRAS[extra])
    # A plain folder of that name in the working directory has a spec too, but no origin.
    require(spec and spec.origin, f"{purpose} needs the `{EXTRAS[extra]}` package: pip install 'headrace[{extra}]'")
