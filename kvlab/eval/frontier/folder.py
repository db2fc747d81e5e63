"""The folder of a frontier, which stores each measurement so that a rerun resumes."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvlab.checkpoints.run_folder import FORMAT_VERSION, RunFolder, stored_identity
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.data.windows import cut_windows
from kvlab.eval.frontier.texts import ScoredText, hash_of_windows
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.train.tasks.policy import labels

Measurement = dict[str, Any]  # some fields of a point, or the sums that they are computed from


class FrontierFolder:
    """Holds the measurements in points.jsonl, and converted models and scorers in `fitted`.

    Older versions cut windows differently. In a folder that they wrote from the same data, the
    points of other windows are set aside, and outdated models and scorers are fitted again.
    """

    def __init__(self, path: Path, model: Decoder, text: ScoredText) -> None:
        self.path, self._stored = path, stored_identity(path)
        self._is_older = self._was_cut_from(model, text)
        is_outdated = self._is_older and (
            model.require_tokenizer().added_ids[0]
            or labels.differ_from_older_runs(model)
            or self._stored.get("calibration_data")
        )
        self.fitted = path / "refitted" if is_outdated or (path / "refitted").is_dir() else path
        self._points = path / "points.jsonl"

    @contextlib.contextmanager
    def claim(self, identity: dict[str, Any]) -> Iterator[None]:
        """Locks the folder, refuses one that holds another run, and upgrades an older one."""
        earlier = {"text": self._stored["text"]} if self._is_older else {}
        with RunFolder(self.path, identity | earlier, {}).claim():
            if self._is_older:
                with files.writing(self.path):
                    self.fitted.mkdir(exist_ok=True)
                    if earlier["text"] != identity["text"] and self._points.exists():
                        self._points.replace(self.path / "outdated-points.jsonl")
                current = {"text": identity["text"], "tokenization_version": TOKENIZATION_VERSION}
                record = stored_identity(self.path) | current
                files.write_versioned(self.path / "run.json", record, FORMAT_VERSION)
            yield

    @functools.cached_property
    def measurements(self) -> dict[str, Measurement]:
        return {line.pop("key", ""): line for line in files.read_log(self._points)}

    def store(self, measurements: dict[str, Measurement]) -> None:
        self.measurements.update(measurements)
        files.write_log(self._points, ({"key": x} | y for x, y in self.measurements.items()))

    def _was_cut_from(self, model: Decoder, text: ScoredText) -> bool:
        """Returns whether an older version cut this folder's windows from the text's sources."""
        stored = self._stored
        if stored.get("task") != "frontier" or stored.get("tokenization_version"):
            return False
        if text.excerpts:
            firsts = ((files.read_log(path)[:1], new[0]) for path, new in text.excerpts.items())
            return all(old and new.startswith(old[0]["text"]) for old, new in firsts)
        documents, tokenizer = text.sources[0].documents(), model.require_tokenizer()
        cut = cut_windows(tokenizer, documents, stored["context"], text.max_tokens, False)
        return stored["text"] == hash_of_windows(sorted((x for x in cut if len(x) > 1), key=len))
