"""Results as JSON."""

import dataclasses
import json
import os
from typing import Any


def print_json(result: Any) -> None:
    print(json.dumps(result, default=_plain, allow_nan=False))


def _plain(value: Any) -> Any:
    """A result's fields, without the bulky ones that its repr leaves out too."""
    if isinstance(value, os.PathLike):
        return str(value)
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
