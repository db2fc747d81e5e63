"""The routes of some sequences, and their file. Routes do not depend on how rows are batched."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from kvlab.errors import KvlabError, check_version
from kvlab.files import write_bytes

FORMAT_VERSION = 1


class Routed(NamedTuple):
    """The tokens that were fed. Layers are those that have experts."""

    tokens: np.ndarray  # [time]
    routes: np.ndarray  # [time, layer, choice]
    early: (
        np.ndarray
    )  # [time, layer, choice], by each router from the layer before; -1 in the first
    prompt_length: np.ndarray  # []
    chances: np.ndarray | None = None  # [time, layer, expert], by a route predictor


@dataclass(frozen=True)
class Trace:
    model: str  # its fingerprint
    experts: int  # in a layer
    expert_bytes: int
    sequences: list[Routed]


def write_trace(trace: Trace, path: Path) -> None:
    arrays = {
        f"{number}.{name}": np.array(x, order="C")
        for number, sequence in enumerate(trace.sequences)
        for name, x in sequence._asdict().items()
        if x is not None
    }
    record = vars(trace) | {"format_version": FORMAT_VERSION, "sequences": len(trace.sequences)}
    write_bytes(path, safetensors.numpy.save(arrays, {"route_trace": json.dumps(record)}))


def read_trace(path: str | Path) -> Trace:
    try:
        with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
            record, names = json.loads((file.metadata() or {})["route_trace"]), set(file.keys())
            check_version(record.pop("format_version", None), FORMAT_VERSION, str(path))
            sequences = [
                Routed(
                    **{
                        x: file.get_tensor(f"{n}.{x}")
                        for x in Routed._fields
                        if f"{n}.{x}" in names
                    }
                )
                for n in range(record.pop("sequences"))
            ]
            return Trace(**record, sequences=sequences)
    except (
        OSError,
        KeyError,
        TypeError,
        json.JSONDecodeError,
        safetensors.SafetensorError,
    ) as error:
        raise KvlabError(
            f"Cannot read {path} as a route trace ({error}). Make one with kvlab record-routes."
        ) from error
