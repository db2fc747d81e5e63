"""`kvlab pca`: principal component analysis of a model's attention heads, keys and values."""

from typing import Annotated, Any

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_table

_HEADINGS = ("Layer", "Effective heads", "Untrained", "Heads for 90%", "Keys", "Values")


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
        seed=seed,
        dtype=loading.dtype,
        out=out,
        mesh=mesh,
    )
    if common.json:
        print_json(result)
        return
    for analysis in result.models:
        print(analysis.name)
        rows = [
            (
                str(layer.layer),
                *(f"{x.effective_rank:.2f}" for x in (layer, layer.at_init)),
                str(layer.components_90),
                *(
                    f"{x.components_90} of {len(x.cumulative_variance)}" if x else ""
                    for x in (layer.keys, layer.values)
                ),
            )
            for layer in analysis.layers
        ]
        print_table(_HEADINGS, rows)
    print("Keys and Values count the principal components that explain 90% of the variance.")
    print(f"Figures and JSON: {result.out}")
