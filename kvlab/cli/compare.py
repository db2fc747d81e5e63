"""`kvlab compare`: trains attention variants side by side."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_table
from kvlab.cli.train import AcceptNewTokens
from kvlab.eval.comparison_results import DEFAULT_VARIANTS, HEADINGS


def compare(
    *,
    variants: Annotated[
        str, Option(help="Attention variants, separated by commas.")
    ] = DEFAULT_VARIANTS,
    preset: Annotated[str, Option(help="A preset's name or a YAML file.")] = "tiny",
    data: options.Data = None,
    encoding: Annotated[str | None, Option(help=options.ENCODING_HELP)] = None,
    steps: options.Steps = None,
    seeds: Annotated[int, Option(help="Number of training runs (seeds) for each variant.")] = 1,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    dtype: options.Dtype = None,
    cache_dtype: options.CacheDtype = None,
    settings: options.Settings = None,
    out: Annotated[str | None, Option(help="Output folder. Default: a folder under runs/.")] = None,
    accept_new_tokens: AcceptNewTokens = False,
    mesh: options.Mesh = None,
    common: groups.Common,
) -> None:
    """Train attention variants on the same batches, and compare loss, KV cache size and speed.

    Example: kvlab compare --variants mha,mla,lrkv --seeds 3
    """
    changes = options.parse_settings(settings, preset)
    result = kvlab.compare(
        variants,
        preset=preset,
        data=options.one_or_several(data),
        encoding=encoding,
        steps=steps,
        batch_size=batch_size,
        dtype=dtype,
        cache_dtype=cache_dtype,
        settings=changes,
        seeds=seeds,
        seed=seed,
        out=out,
        accept_new_tokens=accept_new_tokens,
        mesh=mesh,
    )
    if common.json:
        print_json(result)
        return
    print_table(HEADINGS, result.rows())
    print(f"{result.note}\nReport: {result.report}")
