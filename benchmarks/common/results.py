"""Stores a benchmark's results as they are measured, so that an interrupted run resumes."""

import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from kvlab.errors import KvlabError
from kvlab.io.files import read_versioned, write_versioned

FORMAT_VERSION = 1


class Results:
    """A JSON file of named results, which refuses to mix settings, machines or peer versions."""

    def __init__(self, path: Path, settings: Mapping[str, Any], peers: Iterable[str] = ()) -> None:
        self.path, self.settings = path, dict(settings)
        stored = read_versioned(path, FORMAT_VERSION) if path.exists() else {}
        if (old := stored.get("settings", self.settings)) != self.settings:
            name = next(x for x in old | self.settings if old.get(x, ...) != settings.get(x, ...))
            raise KvlabError(
                f"{path} is a different run: {name} is {old.get(name)} there and "
                f"{settings.get(name)} here. Choose another --out."
            )
        self.machine = machine() | {name: importlib.metadata.version(name) for name in peers}
        if stored.get("machine", self.machine) != self.machine:
            raise KvlabError(f"{path} was measured on {stored['machine']}. Choose another --out.")
        self.rows: dict[str, Any] = stored.get("rows", {})
        if not stored:  # written now, so that files saved beside it are tied to these settings
            self._write()

    @property
    def hardware(self) -> str:
        device, cores, jax_version = (self.machine[x] for x in ("device", "cores", "jax"))
        return (f"{cores} CPU cores" if device == "cpu" else device) + f", JAX {jax_version}"

    def get(self, name: str, measure: Callable[[], Any], show: bool = True) -> Any:
        """Returns the result with this name, measuring and saving it first if it is missing."""
        if name not in self.rows:
            self.put(name, measure())
        if show:
            print(name, self.rows[name], flush=True)
        return self.rows[name]

    def put(self, name: str, row: Any) -> None:
        self.rows[name] = row
        self._write()

    def _write(self) -> None:
        content = {"machine": self.machine, "settings": self.settings, "rows": self.rows}
        write_versioned(self.path, content, FORMAT_VERSION)


def machine() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = jax.devices()[0].device_kind
    return {"device": device, "cpu": platform.machine(), "cores": cores, "jax": jax.__version__}
