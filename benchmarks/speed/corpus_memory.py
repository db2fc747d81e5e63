"""Peak resident memory of `kvlab train`, tokenising included, on corpora of two sizes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kvlab.configs.training import DataConfig
from kvlab.data.sources import find_source

RECORD_CHARACTERS = 1000


def write_corpus(path: Path, megabytes: int) -> None:
    """Python's standard library, over and over: one text, or short JSONL records."""
    text = "".join(map("".join, find_source(None, DataConfig()).documents()))[:1_000_000]
    if path.suffix == ".jsonl":
        starts = range(0, len(text), RECORD_CHARACTERS)
        text = "".join(json.dumps({"text": text[i : i + RECORD_CHARACTERS]}) + "\n" for i in starts)
    with path.open("w", encoding="utf-8") as file:
        file.writelines([text] * megabytes)


def peak_megabytes(name: str, megabytes: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder, name), megabytes)
        flags = ["--data", name, "--steps", str(steps), "--json"]
        process = subprocess.Popen(
            [sys.executable, "-m", "kvlab", "train", "tiny", *flags],
            cwd=folder,
            env=os.environ | {"KVLAB_CACHE": str(Path(folder, "cache"))},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("Training failed.")
    return usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    steps = parser.parse_args().steps
    for name in ("corpus.txt", "corpus.jsonl"):
        small, large = (peak_megabytes(name, size, steps) for size in (100, 1000))
        print(
            f"{name}: {small:.0f} MB at 100 MB, {large:.0f} MB at 1 GB ({large / small - 1:+.1%})"
        )
