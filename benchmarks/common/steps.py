"""Runs the steps of a results page, and gathers what they print and draw."""

import functools
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.common import public_texts
from kvlab.errors import KvlabError
from kvlab.io import files

ROOT = Path(__file__).parents[2]
_PROGRAMS = {"kvlab": [sys.executable, "-m", "kvlab"], "python": [sys.executable]}


@dataclass(frozen=True)
class Step:
    """A `kvlab` or `python` command that runs in the output folder, and prints a page's table.

    In it, texts/NAME is one of `public_texts.TEXTS`, and DATA/PATH is in the folder of data.
    Pages that list the same step share its result.
    """

    name: str
    command: str
    figures: Mapping[str, str] = field(default_factory=dict)  # name in docs/: file that it draws
    reads: Sequence["Step"] = ()  # whose output it uses, so that it runs again if they change

    @property
    def key(self) -> str:
        return " && ".join([*(x.key for x in self.reads), self.command])


def run_page(
    page: str, steps: Sequence[Step], data: Path, out: Path, only: Collection[str] = ()
) -> Path:
    """Runs the steps that have not finished, or those of them in `only`. Returns their report."""
    if unknown := set(only) - set(names := [x.name for x in steps]):
        raise KvlabError(f"{page} has no step {min(unknown)}. Choose from {', '.join(names)}.")
    left = [x for x in steps if (x.name in only or not only) and not _record(x, out)]
    commands = [_prepared(x, data, out) for x in left]  # so that missing data is found at once
    report = out / f"{page}.md"
    for step, command in zip(left, commands, strict=True):
        _run(step, command, out)
        _write_report(report, steps, out)
    _write_report(report, steps, out)
    return report


def _record(step: Step, out: Path) -> dict[str, Any] | None:
    """Returns what was stored when this very command finished, if it has."""
    path = out / "steps" / f"{step.name}.json"
    record = files.read_json(path) if path.exists() else {}
    return record if record.get("command") == step.key else None


def _prepared(step: Step, data: Path, out: Path) -> list[str]:
    """Builds the texts that a step reads, and returns its command's words."""
    program, *words = shlex.split(step.command)
    for index, word in enumerate(words):
        if word.startswith("texts/"):
            public_texts.build(word.removeprefix("texts/"), data, out / "texts")
        elif word.startswith("DATA/"):
            if not (path := data / word.removeprefix("DATA/")).exists():
                raise KvlabError(f"{path} is missing. --help says where to get it.")
            words[index] = str(path.resolve())
    return [*_PROGRAMS[program], *words]


def _run(step: Step, command: list[str], out: Path) -> None:
    print(f"{step.name}: {step.command}", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "COLUMNS": "200"}
    started, printed = time.monotonic(), []
    with subprocess.Popen(command, cwd=out, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            printed.append(line)
    if process.returncode:
        raise KvlabError(
            f"The step {step.name} ended with status {process.returncode}. Once the cause above is "
            "mended, the same command goes on from there."
        )
    record = {"command": step.key, "printed": "".join(printed), "machine": _machine()}
    record["took"] = f"{time.monotonic() - started:.0f} s"
    files.write_versioned(out / "steps" / f"{step.name}.json", record, 1)


@functools.cache
def _machine() -> str:
    """Starts JAX in another process, since this one would keep an accelerator from the steps."""
    asking = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    device = subprocess.check_output(asking, text=True).strip()
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu = next(iter(re.findall(r"model name\s*: (.*)", info)), platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{cpu}, cores: {cores}, device: {device}, kvlab {version('kvlab')}, JAX {version('jax')}"
    )


def _write_report(path: Path, steps: Sequence[Step], out: Path) -> None:
    parts = [f"# {path.stem}"]
    for step in steps:
        parts += [f"## {step.name}", f"```sh\n{step.command}\n```"]
        if not (record := _record(step, out)):
            parts.append("This step has not run yet.")
            continue
        parts.append(f"Its last run took {record['took']} ({record['machine']}).")
        parts.append(f"```text\n{record['printed'].rstrip()}\n```")
        for name, drawn in step.figures.items():
            with files.reading(out / drawn):
                figure = (out / drawn).read_bytes()
            files.write_bytes(out / name, figure)
            parts.append(f"![{name}]({name})")
    files.write_text(path, "\n\n".join(parts) + "\n")
