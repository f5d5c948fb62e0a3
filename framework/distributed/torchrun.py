"""Hands the cause of a failure to torchrun, which prints it at the very end of its own report."""

import contextlib
import json
import os
import time
from pathlib import Path

_SECONDS_EARLIER = 5


def record_cause(message: str) -> None:
    """Writes the error file that torchrun has named for this rank, in the form of its `ErrorHandler`.

    With no such file, torchrun ends with its own traceback and a table of exit codes, and the cause scrolls away.
    """
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # Its root cause is the earliest failure, in whole seconds. So this one must not tie with the ranks that follow.
        details = {"py_callstack": message, "timestamp": str(int(time.time()) - _SECONDS_EARLIER)}
        whole, partial = Path(file), Path(f"{file}.partial")  # torchrun itself would crash on half a file
        with contextlib.suppress(OSError):  # the message has been printed too
            partial.write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
            partial.replace(whole)
