"""The folder of one training run: what the run is, its metrics, and its checkpoints."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvlab.checkpoints.store import Checkpoints
from kvlab.errors import KvlabError
from kvlab.files import is_vacant, read_text, read_versioned, write_text, write_versioned

FORMAT_VERSION = 1


class RunFolder:
    def __init__(
        self, path: str | Path, identity: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        """Refuses a folder that holds anything but this same run. Writes nothing.

        `identity` is a flat JSON object of all that decides the run's result. `defaults` stand
        in for settings that did not exist when the folder was written.
        """
        self.path, self.identity = Path(path).expanduser(), dict(identity)
        self.checkpoints = Checkpoints(self.path)
        self._record, self._metrics = self.path / "run.json", self.path / "metrics.jsonl"
        if is_vacant(self.path):
            return
        if not self._record.is_file():
            raise KvlabError(f"{self.path} exists and is not a training run. Choose another --out.")
        stored = read_versioned(self._record, FORMAT_VERSION)
        check_same_run(self.path, {**defaults, **stored}, identity)

    def begin(self, step: int) -> None:
        """Claims the folder, and forgets the metrics of steps that are about to run again."""
        write_versioned(self._record, self.identity, FORMAT_VERSION)
        kept = (json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step)
        write_text(self._metrics, "".join(kept))

    def log(self, row: Mapping[str, float]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def metrics(self) -> list[dict[str, float]]:
        text = read_text(self._metrics) if self._metrics.exists() else ""
        *lines, _cut_off_by_a_kill = text.split("\n")
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except json.JSONDecodeError as error:
            raise KvlabError(f"{self._metrics} is damaged. Move it away to go on.") from error


def check_same_run(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    differences = [
        f"{key} is {stored.get(key)!r} there and {wanted.get(key)!r} here"
        for key in {**stored, **wanted}
        if stored.get(key) != wanted.get(key)
    ]
    if differences:
        raise KvlabError(
            f"{folder} holds a different run: {'; '.join(differences)}. "
            "Choose another --out, or delete that one."
        )
