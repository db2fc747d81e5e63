"""What a report says of its own origin: the model, data, settings, hardware and versions."""

import importlib.metadata
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from kvlab.report.sharing import shareable


@dataclass(frozen=True)
class Provenance:
    """The inputs of the run that a report shows."""

    model: str
    data: str
    settings: Mapping[str, Any]

    def as_text(self) -> dict[str, str]:
        """Returns the lines that a report prints, which name no folder of this machine."""
        settings = shareable(self.settings)
        versions = [f"{x} {importlib.metadata.version(x)}" for x in ("kvlab", "jax", "flax")]
        return {
            "model": shareable(self.model),
            "data": shareable(self.data),
            "settings": ", ".join(f"{x}={y}" for x, y in settings.items() if y is not None),
            "hardware": jax.devices()[0].device_kind,
            "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        }


def name_of_model(given: Any, fingerprint: str) -> str:
    """Returns the name or path that a model was given by, if any, with the hash of its weights."""
    weights = f"weights {fingerprint[:12]}"
    return weights if hasattr(given, "fingerprint") else f"{given} ({weights})"
