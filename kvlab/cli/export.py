"""`kvlab export`: writes a model as a Hugging Face checkpoint."""

from dataclasses import replace
from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json
from kvlab.io.files import check_vacant, local_path


def export(
    *,
    model: options.Model,
    out: Annotated[str, Option(help="Output folder, which must be new or empty.")],
    loading: groups.Loading,
    common: groups.Common,
) -> None:
    """Write a model in the Hugging Face format. Without --dtype, no weight is rounded.

    Example: kvlab export --model runs/tuned --out tuned-hf --dtype bfloat16
    """
    check_vacant(local_path(out, "--out"))
    loading = replace(loading, dtype=loading.dtype or "stored")
    result = kvlab.export(loading.load(model), out)
    if common.json:
        print_json(result)
    else:
        print(f"Wrote a {result.family} model to {result.out}")
