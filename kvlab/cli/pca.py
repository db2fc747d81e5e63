"""`kvlab pca`: principal component analysis of a model's attention heads, keys and values."""

from typing import Annotated, Any

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_table


def pca(
    *,
    model: Annotated[
        list[str], Option(help="A Hugging Face Hub name or a model folder. Repeatable.")
    ],
    out: Annotated[str, Option(help="Output folder for the JSON and figures.")] = "runs/pca",
    data: options.Data = None,
    max_tokens: Annotated[
        int, Option(help="Tokens of --data for the key and value spectra. 0 skips them.")
    ] = 8192,
    text_field: options.TextField = "text",
    encoding: options.Encoding = "utf-8",
    seed: options.Seed = 0,
    loading: groups.Loading,
    mesh: options.Mesh = None,
    common: groups.Common,
) -> None:
    """Measure head diversity, and how close to low-rank the keys and values are, by PCA.

    Example: kvlab pca --model runs/mha --model runs/lrkv --out runs/pca
    """
    models: Any = model  # `pca` loads names one at a time, but has no loading option but dtype
    if loading.arguments().keys() - {"dtype"}:
        models = {name: loading.load(name, mesh) for name in model}
    result = kvlab.pca(
        models,
        data=options.one_or_several(data),
        max_tokens=max_tokens,
        text_field=text_field,
        encoding=encoding,
        seed=seed,
        dtype=loading.dtype,
        out=out,
        mesh=mesh,
    )
    if common.json:
        print_json(result)
        return
    from kvlab.eval.diversity import HEADINGS

    for analysis in result.models:
        print(analysis.name)
        print_table(HEADINGS, [layer.row() for layer in analysis.layers])
    print("Keys and Values count the principal components that explain 90% of the variance.")
    print(f"Figures and tables: {result.out}")
