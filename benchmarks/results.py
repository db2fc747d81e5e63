"""A benchmark's figures, kept as they come so that it can resume."""

import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from kvlab.files import check_same_run, read_versioned, write_versioned

FORMAT_VERSION = 1


class Results:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, self.settings = path, dict(settings)
        stored = read_versioned(path, FORMAT_VERSION) if path.exists() else {}
        check_same_run(path, stored.get("settings", settings), settings)
        self.rows: dict[str, Any] = stored.get("rows", {})
        if not stored:  # at once, so that whatever is saved beside it is tied to these settings
            self._write()

    def get(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.rows:
            self.rows[name] = measure()
            self._write()
        print(name, self.rows[name], flush=True)
        return self.rows[name]

    def _write(self) -> None:
        content = {"machine": machine(), "settings": self.settings, "rows": self.rows}
        write_versioned(self.path, content, FORMAT_VERSION)


def machine() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = jax.devices()[0].device_kind
    return {"device": device, "cpu": platform.machine(), "cores": cores, "jax": jax.__version__}
