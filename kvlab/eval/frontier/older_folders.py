"""Opens a folder from before `frontier` scored only full windows that each start with BOS."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvlab.checkpoints.run_folder import FORMAT_VERSION, RunFolder, stored_identity
from kvlab.data.encoding import TOKENIZATION_VERSION
from kvlab.data.sources import Source
from kvlab.data.windows import cut_windows
from kvlab.eval.frontier.texts import ScoredText, hash_of_windows
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.train.tasks.policy import labels

_REFITTED = "refitted"


def had_same_data(
    out: Path, sources: Mapping[str, Source], text: ScoredText, model: Decoder, max_tokens: int
) -> bool:
    """Returns whether `out` is an older folder whose windows were cut from these sources."""
    stored = stored_identity(out)
    if stored.get("task") != "frontier" or stored.get("tokenization_version"):
        return False
    if text.excerpts:
        firsts = ((files.read_log(path)[:1], new[0]) for path, new in text.excerpts.items())
        return all(old and new.startswith(old[0]["text"]) for old, new in firsts)
    (source,), tokenizer = sources.values(), model.require_tokenizer()
    cut = cut_windows(tokenizer, source.documents(), stored["context"], max_tokens, False)
    return stored["text"] == hash_of_windows(sorted((x for x in cut if len(x) > 1), key=len))


def folder_for_fitting(out: Path, is_older: bool, model: Decoder) -> Path:
    """Returns the folder for converted models and scorers, apart from any that are outdated."""
    adds_bos = bool(model.require_tokenizer().added_ids[0])
    had_calibration = stored_identity(out).get("calibration_data")
    is_outdated = is_older and (adds_bos or had_calibration or labels.differ_from_older_runs(model))
    return out / _REFITTED if is_outdated or (out / _REFITTED).is_dir() else out


@contextlib.contextmanager
def claimed(out: Path, identity: dict[str, Any], is_older: bool, fitted: Path) -> Iterator[None]:
    """Locks the folder. In an older one, points of other windows move to a file of their own."""
    earlier = {"text": stored_identity(out)["text"]} if is_older else {}
    with RunFolder(out, identity | earlier, {}).claim():
        if is_older:
            with files.writing(out):
                fitted.mkdir(exist_ok=True)
                if earlier["text"] != identity["text"] and (out / "points.jsonl").exists():
                    (out / "points.jsonl").replace(out / "outdated-points.jsonl")
            current = {"text": identity["text"], "tokenization_version": TOKENIZATION_VERSION}
            files.write_versioned(out / "run.json", stored_identity(out) | current, FORMAT_VERSION)
        yield
