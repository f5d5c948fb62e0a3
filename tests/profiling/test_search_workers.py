import subprocess
import sys

SCRIPT = """
import os
from framework.profiling.search_workers import search_workers

print(search_workers(2).submit(abs, -3).result(), flush=True)
os._exit(0)
"""


def test_workers_end_with_a_parent_that_does_not_shut_them_down():
    # They share its output, which therefore closes only once they have all gone.
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60).stdout == "3\n"
