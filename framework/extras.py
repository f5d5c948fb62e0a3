"""The optional packages, by the extra that installs each."""

import importlib.util

from framework.errors import require

EXTRAS = {"hub": "datasets", "lora": "peft", "parquet": "pyarrow"}


def require_extra(extra: str, purpose: str) -> None:
    """Imports nothing, since these take seconds."""
    package = EXTRAS[extra]
    spec = importlib.util.find_spec(package)
    # A plain folder of that name in the working directory has a spec too, but no origin.
    # The advice names the package: from a bare clone, pip would look for `headrace[...]` in the index.
    require(spec and spec.origin, f"{purpose} needs the `{package}` package: pip install {package}")
