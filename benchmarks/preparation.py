"""Measures the time and memory that `headrace data` takes for files of growing size, and prints a table.

The files are made of paragraphs of Python's reference manual, drawn at random, and are deleted afterwards.
"""

import argparse
import contextlib
import csv
import gzip
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import psutil

ROOT = Path(__file__).resolve().parent.parent
READ = """
import sys
from framework.data.config import DataConfig
from framework.data.reading.formats import read_examples
from framework.data.reading.sources import find_source
from framework.data.tally import Tally

examples = read_examples(find_source(sys.argv[1]), DataConfig(), lambda share: None, Tally(sys.argv[1]))
print(sum(example.size for example in examples), "characters")
"""
FILES = {
    "jsonl": "rows.jsonl",
    "json": "rows.json",
    "text": "one.txt",
    "csv": "rows.csv",
    "parquet": "rows.parquet",
    "gzip": "rows.jsonl.gz",
    "chats": "chats.jsonl",
}


def documents(size: int) -> Iterator[str]:
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    paragraphs, draw = [part for part in paragraphs if len(part) > 100], random.Random(0)
    while size > 0:
        text = "\n".join(draw.choices(paragraphs, k=draw.randint(2, 12)))
        size -= len(text)
        yield text


def write(form: str, path: Path, size: int) -> None:
    """The JSON array is one line, and the Parquet file one row group: the hardest cases for a reader."""
    texts = documents(size)
    if form == "parquet":
        import pyarrow.parquet

        table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.large_string())})
        pyarrow.parquet.write_table(table, path, row_group_size=len(table))
        return
    with gzip.open(path, "wt", 1, "utf-8") if form == "gzip" else path.open("w", encoding="utf-8", newline="") as file:
        if form == "text":
            file.writelines(f"{text}\n\n" for text in texts)
        elif form == "csv":
            file.write("id,text\n")
            csv.writer(file).writerows(enumerate(texts))
        elif form == "json":
            file.writelines(("," if at else "[") + json.dumps({"text": text}) for at, text in enumerate(texts))
            file.write("]")
        else:
            file.writelines(json.dumps(chat(text) if form == "chats" else {"text": text}) + "\n" for text in texts)


def chat(text: str) -> dict[str, object]:
    turns = enumerate(text.split("\n"))
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in turns]}


def measure(words: list[str], path: Path) -> tuple[float, float, int]:
    """Seconds, CPU seconds, and the peak of all processes' resident memory together, sampled 20 times a second."""
    command = [sys.executable, *words]
    environment = os.environ | {"HEADRACE_CACHE": str(path.parent / "cache"), "OMP_NUM_THREADS": "1"}
    start, spent, peak = time.perf_counter(), cpu_seconds(), 0
    with psutil.Popen(command, cwd=ROOT, env=environment, stdout=sys.stderr) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                # A worker shows its parent's memory between its start and its exec.
                workers = [child for child in process.children(recursive=True) if child.cmdline() != command]
                peak = max(peak, sum(each.memory_info().rss for each in (process, *workers)))
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, cpu_seconds() - spent, peak


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FILES, default=["jsonl"])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000], help="of text")
    parser.add_argument("--read-only", action="store_true", help="run the readers alone, with no tokenizer or cache")
    arguments = parser.parse_args()
    print(
        f"{'The readers alone' if arguments.read_only else arguments.model}, on {len(os.sched_getaffinity(0))} cores\n"
    )
    print("| Format | Text (MB) | Time (s) | CPU (s) | Peak memory (GiB) | Second launch (s) |\n" + "|---" * 6 + "|")
    for form in arguments.formats:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                write(form, path := Path(folder, FILES[form]).absolute(), megabytes * 10**6)
                words = ["launch.py", "data", f"model.path={arguments.model}", f"data.train={path}", "--samples=0"]
                seconds, cpu, peak = measure(["-c", READ, str(path)] if arguments.read_only else words, path)
                again = "" if arguments.read_only else f"{measure(words, path)[0]:.0f}"
            figures = f"{seconds:.0f} | {cpu:.0f} | {peak / 2**30:.2f} | {again}"
            print(f"| {form} | {megabytes:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
