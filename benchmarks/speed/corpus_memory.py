"""Measures the peak resident memory of `kvlab train`, with tokenising, on two corpus sizes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common.flags import Parser
from kvlab.configs.sections import DataConfig
from kvlab.data.sources import find_source

RECORD_CHARACTERS = 1000
FORMATS = ["txt", "jsonl"]


def write_corpus(path: Path, megabytes: int) -> None:
    """Writes copies of Python's standard library source, as one text or as JSONL records."""
    text = "".join(map("".join, find_source(None, DataConfig()).documents()))[:1_000_000]
    if path.suffix == ".jsonl":
        starts = range(0, len(text), RECORD_CHARACTERS)
        text = "".join(json.dumps({"text": text[i : i + RECORD_CHARACTERS]}) + "\n" for i in starts)
    with path.open("w", encoding="utf-8") as file:
        file.writelines([text] * megabytes)


def peak_megabytes(name: str, megabytes: int, preset: str, steps: int) -> float:
    """Trains on a new corpus in a new process, and returns that process's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder, name), megabytes)
        flags = ["--data", name, "--steps", str(steps), "--json"]
        process = subprocess.Popen(
            [sys.executable, "-m", "kvlab", "train", preset, *flags],
            cwd=folder,
            env=os.environ | {"KVLAB_CACHE": str(Path(folder, "cache"))},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("Training failed.")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = Parser(__doc__)
    parser.add_size("--steps", 120, "Training steps.")
    parser.add_size("--preset", "tiny", "The preset or config file to train.")
    parser.add_size("--megabytes", [100, 1000], "The two corpus sizes.", nargs=2)
    parser.add_size("--formats", FORMATS, "The corpus formats.", choices=FORMATS)
    args = parser.parse_args()
    # Training runs in another folder, where a relative path would not be found.
    preset = str(Path(args.preset).resolve()) if Path(args.preset).is_file() else args.preset
    for name in (f"corpus.{suffix}" for suffix in args.formats):
        small, large = (peak_megabytes(name, size, preset, args.steps) for size in args.megabytes)
        print(
            f"{name}: peak {small:.0f} MB for a corpus of {args.megabytes[0]:,} MB, "
            f"{large:.0f} MB for {args.megabytes[1]:,} MB ({large / small - 1:+.1%})"
        )


if __name__ == "__main__":
    main()
