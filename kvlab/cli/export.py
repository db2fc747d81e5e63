"""`kvlab export`."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json


def export(
    *,
    model: options.Model,
    out: Annotated[str, Option(help="A new or empty folder.")],
    tokenizer: options.Tokenizer = None,
    dtype: options.Dtype = None,
    common: groups.Common,
) -> None:
    """Write a model in the Hugging Face format.

    Example: kvlab export --model runs/tuned --out tuned-hf --dtype bfloat16
    """
    result = kvlab.export(kvlab.load(model, dtype, tokenizer=tokenizer), out)
    if common.json:
        print_json(result)
    else:
        print(f"Wrote a {result.family} model to {result.out}")
