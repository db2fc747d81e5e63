"""`kvlab train-policy`: trains the scorer of the learned eviction policy."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json


def train_policy(
    *,
    model: options.Model,
    out: Annotated[str, Option(help="Output folder for the text, its labels and the scorer.")],
    data: Annotated[
        list[str] | None,
        Option(help="Text to learn from. Repeatable. Default: the model samples its own."),
    ] = None,
    max_tokens: Annotated[int, Option(help="The most tokens of text to read or sample.")] = 24_576,
    context: Annotated[
        int | None, Option(help="Tokens in a training row. Default: up to 1,024.")
    ] = None,
    recall_weight: Annotated[
        float, Option(help="More helps to find facts, and costs some perplexity.")
    ] = 0.01,
    text_field: options.TextField = "text",
    encoding: options.Encoding = "utf-8",
    epochs: Annotated[int, Option(help="Number of training passes over the labels.")] = 5,
    learning_rate: Annotated[float, Option(help="AdamW's learning rate.")] = 8e-3,
    seed: options.Seed = 0,
    loading: groups.Loading,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Train the scorer for --policy learned. It needs no data. Rerun the command to resume.

    Example: kvlab train-policy --model HuggingFaceTB/SmolLM2-135M-Instruct --out runs/scorer
    """
    hosts.join()
    result = kvlab.train_policy(
        loading.load(model, mesh),
        options.one_or_several(data) if data else None,
        out=out,
        max_tokens=max_tokens,
        context=context,
        recall_weight=recall_weight,
        text_field=text_field,
        encoding=encoding,
        epochs=epochs,
        learning_rate=learning_rate,
        seed=seed,
    )
    if common.json:
        print_json(result)
        return
    print(
        f"Labelled {result.tokens:,} tokens, and held out {result.held_out_tokens:,}.\n"
        f"Use to later text: rank correlation {result.rank_correlation:.3f}, top-20% recall "
        f"{result.top_recall:.1%}. Use to a quotation: {result.quoted.rank_correlation:.3f} and "
        f"{result.quoted.top_recall:.1%}.\nSaved in {result.out}"
    )
