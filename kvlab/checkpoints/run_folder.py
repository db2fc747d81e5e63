"""The folder of one training run, which holds its settings, metrics and checkpoints."""

import contextlib
import shlex
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from kvlab.checkpoints.store import Checkpoints
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.parallel import hosts

FORMAT_VERSION = 1
_RECORD = "run.json"
_VERSION = "tokenization_version"
_DATA_HASHES = ("data_hash", "data")


def stored_identity(out: Path | None) -> dict[str, Any]:
    """Returns the settings of the run in `out`, or none if there is no run."""
    if out is None or not files.is_file(out / _RECORD):
        return {}
    return files.read_versioned(out / _RECORD, FORMAT_VERSION)


def check_same_run(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuses to resume in a folder whose stored settings differ from the wanted ones."""
    if stored.get("task") != wanted.get("task"):
        raise KvlabError(f"{folder} holds a different run, of another kind. Choose another --out.")
    differences = "; ".join(
        f"{key} is {stored.get(key)!r} there and {wanted.get(key)!r} here"
        for key in {**stored, **wanted}
        if stored.get(key) != wanted.get(key)
    )
    if not differences:
        return
    remedy = "Choose another --out, or resume it with the inputs and settings that it began with."
    is_language_model = "num_layers" in stored and "num_layers" in wanted
    if is_language_model and Checkpoints(folder).steps():
        command = f"kvlab train --model {shlex.quote(str(folder))} --data DATA --out NEW_FOLDER"
        remedy += f" To train on from its weights, run `{command}`, or pass those to kvlab.fit."
    raise KvlabError(f"{folder} holds a different run: {differences}. {remedy}")


def resumed_record(
    folder: Path,
    stored: Mapping[str, Any],
    wanted: Mapping[str, Any],
    accept_new_tokens: bool | None = None,
) -> dict[str, Any]:
    """Returns the record with which a stored run goes on as `wanted`, and refuses another run.

    A run from an older tokenisation may go on with other tokens, if `accept_new_tokens`. The record
    then keeps their hash under `earlier_tokens`. None is for callers that do not offer the choice.
    """
    stored, wanted = dict(stored), dict(wanted)
    began, now = stored.pop(_VERSION, 0), wanted.pop(_VERSION, TOKENIZATION_VERSION)
    earlier = stored.pop("earlier_tokens", [])
    keys = () if accept_new_tokens is None else _DATA_HASHES
    hashes = {key: wanted[key] for key in keys if wanted.get(key) and stored.get(key)}
    changed = {key: stored[key] for key in hashes if stored[key] != hashes[key]}
    if changed and isinstance(began, int) and began < TOKENIZATION_VERSION:
        check_same_run(folder, stored | hashes, wanted)
        if not accept_new_tokens:
            raise KvlabError(
                f"{folder} holds a run that began on other tokens (its {min(changed)} differs), "
                "and kvlab has corrected its tokenisation since. If the data is the same, pass "
                "--accept-new-tokens (accept_new_tokens=True in Python) to resume on the corrected "
                "tokens. Otherwise choose another --out."
            )
        earlier = [*earlier, changed | {_VERSION: began}]
    else:
        check_same_run(folder, stored, wanted)
    # Without a hash, nothing shows that what the folder holds came from today's tokens.
    wanted[_VERSION] = now if hashes else began
    return wanted | ({"earlier_tokens": earlier} if earlier else {})


class RunFolder:
    """A run's folder, which refuses to be resumed with different settings.

    Every host reads it and saves its shard of each checkpoint. Only the first host writes the other
    files.
    """

    def __init__(
        self,
        path: str | Path,
        identity: Mapping[str, Any],
        defaults: Mapping[str, Any],
        accept_new_tokens: bool | None = None,
    ) -> None:
        """Refuses a folder that holds anything but this same run. Writes nothing.

        `identity` is a flat JSON object of all that determines the result. `defaults` stand
        in for settings that did not exist when the folder was written. `resumed_record` explains
        `accept_new_tokens`.
        """
        self.path, self._identity, self._defaults = files.as_path(path), identity, defaults
        self._accept_new_tokens = accept_new_tokens
        self.checkpoints = Checkpoints(self.path)
        self._record, self._metrics = self.path / _RECORD, self.path / "metrics.jsonl"
        self._owner, self._token = self.path / ".owner", uuid.uuid4().hex
        self._rows: list[Mapping[str, float]] = []
        self.run_id: str | None = self._checked_record().get("run_id")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the folder against other runs, and writes run.json. The lock dies with the run."""
        with contextlib.ExitStack() as held:
            with hosts.together():
                if hosts.is_first():
                    self._lock(held)
                    record = self._checked_record() or {
                        "run_id": uuid.uuid4().hex[:12],
                        _VERSION: TOKENIZATION_VERSION,
                        **self._identity,
                    }
                    self.run_id = record["run_id"]
                    if record != stored_identity(self.path):
                        files.write_versioned(self._record, record, FORMAT_VERSION)
            with hosts.together():
                if not self._checked_record():
                    raise KvlabError(
                        f"Not every host sees {self.path}. Use a shared disk or gs://."
                    )
            yield

    def extend(self, identity: Mapping[str, Any], step: int, name: str) -> None:
        """Turns the run into a longer one, `identity`, whose steps up to `step` are the same.

        The shorter run's later checkpoints and its metrics are kept under `name`.
        """
        with self.claim(), hosts.together():
            if hosts.is_first():
                files.write_log(self.path / f"metrics-{name}.jsonl", self.metrics())
                self.checkpoints.branch_off_after(step, name)
                record = self._checked_record() | dict(identity)
                files.write_versioned(self._record, record, FORMAT_VERSION)
        self._identity = identity

    def begin(self, step: int) -> list[dict[str, float]]:
        """Rewinds the folder to `step`, where training resumes. Returns the earlier metrics."""
        with hosts.together():
            rows = [row for row in self.metrics() if row["step"] <= step]
        with hosts.together():
            if hosts.is_first():
                self.checkpoints.set_aside_after(step)
                self._rows = list(rows)
                files.write_log(self._metrics, self._rows)
        return rows

    def log(self, row: Mapping[str, float]) -> None:
        if not hosts.is_first():
            return
        self._rows.append(row)
        if not files.is_remote(self.path):
            files.append_log(self._metrics, row)

    def before_saving(self) -> None:
        """In a bucket, checks that this run still owns the folder, and uploads the metrics.

        Buckets support neither locks nor appends, so the run that started last is the owner.
        """
        if files.is_remote(self.path):
            with hosts.together(), files.reading(self._owner):
                if hosts.is_first():
                    if self._owner.read_text() != self._token:
                        raise KvlabError(
                            f"Another run has taken over {self.path}, so this one ends."
                        )
                    files.write_log(self._metrics, self._rows)

    def metrics(self) -> list[dict[str, float]]:
        return files.read_log(self._metrics)

    def _checked_record(self) -> dict[str, Any]:
        """Returns what run.json holds once the stored run is resumed, or nothing without one."""
        if files.is_vacant(self.path):
            return {}
        if not files.is_file(self._record):
            raise KvlabError(f"{self.path} exists and is not a run folder. Choose another --out.")
        stored = {**self._defaults, **files.read_versioned(self._record, FORMAT_VERSION)}
        run_id = stored.pop("run_id", None) or uuid.uuid4().hex[:12]
        record = resumed_record(self.path, stored, self._identity, self._accept_new_tokens)
        return {"run_id": run_id, **record}

    def _lock(self, held: contextlib.ExitStack) -> None:
        if files.is_remote(self.path):
            files.write_text(self._owner, self._token)
            return
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise KvlabError(
                    f"Another run is writing to {self.path}. Stop it, or choose another --out."
                ) from None


def stage_folder(parent: Path, name: str, settings: Mapping[str, Any]) -> RunFolder:
    """Returns the folder of one training stage within a run. Other settings get another folder."""
    return RunFolder(parent / f"{name}-{files.digest(settings)}", settings, {})
