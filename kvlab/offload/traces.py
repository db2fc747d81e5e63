"""Route traces, which record each token's experts whatever the batching, and their files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvlab.errors import check_version
from kvlab.io.array_files import DamagedArrays, read_arrays, write_arrays
from kvlab.io.files import as_path

FORMAT_VERSION = 1


class Routed(NamedTuple):
    """One sequence's tokens and chosen experts. Only mixture-of-experts layers are counted."""

    tokens: np.ndarray  # [time]
    routes: np.ndarray  # [time, layer, choice]
    # Each router's choice when run on the previous layer's state; -1 in the first layer.
    early: np.ndarray  # [time, layer, choice]
    prompt_length: np.ndarray  # []
    chances: np.ndarray | None = None  # [time, layer, expert], a route predictor's probabilities


@dataclass(frozen=True)
class Trace:
    """The recorded routes of several sequences through one model."""

    model: str  # its fingerprint
    experts: int  # in a layer
    expert_bytes: int
    sequences: list[Routed]


def write_trace(trace: Trace, path: Path) -> None:
    arrays = {
        f"{number}.{name}": x
        for number, sequence in enumerate(trace.sequences)
        for name, x in sequence._asdict().items()
        if x is not None
    }
    record = vars(trace) | {"format_version": FORMAT_VERSION, "sequences": len(trace.sequences)}
    write_arrays(path, arrays, {"route_trace": json.dumps(record)})


def read_trace(path: str | Path) -> Trace:
    remedy = "It cannot serve as a route trace. Make one with kvlab record-routes."
    arrays, metadata = read_arrays(as_path(path), remedy)
    try:
        record = json.loads(metadata["route_trace"])
        check_version(record.pop("format_version", None), FORMAT_VERSION, str(path))
        sequences = [
            Routed(**{x: arrays[f"{n}.{x}"] for x in Routed._fields if f"{n}.{x}" in arrays})
            for n in range(record.pop("sequences"))
        ]
        trace = Trace(**record, sequences=sequences)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise DamagedArrays(f"{path} holds something else ({error}). {remedy}") from error
    if any(((x.routes < 0) | (x.routes >= trace.experts)).any() for x in sequences):
        raise DamagedArrays(f"{path} is damaged: it names experts that do not exist. {remedy}")
    return trace
