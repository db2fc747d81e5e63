"""`kvlab train`: trains a language model from scratch, or fine-tunes one."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json
from kvlab.errors import KvlabError

AcceptNewTokens = Annotated[
    bool,
    Option(
        "--accept-new-tokens",
        help="Resume a run from an older kvlab, though its data now gives corrected tokens.",
    ),
]


def train(
    *,
    config: Annotated[
        str | None,
        Argument(metavar="PRESET_OR_YAML", help="A preset, such as tiny, or a YAML file."),
    ] = None,
    model: Annotated[
        str | None, Option(help="Fine-tune this Hub model or folder on --data.")
    ] = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = None,
    add_bos_token: options.AddBosToken = None,
    attention: options.Attention = None,
    data: options.Data = None,
    data_weights: Annotated[
        str | None,
        Option(help="Mix several --data, with these relative shares of the rows, such as 3,1."),
    ] = None,
    text_field: Annotated[
        str | None, Option(help="The field of each record that holds the text.")
    ] = None,
    encoding: Annotated[str | None, Option(help=options.ENCODING_HELP)] = None,
    split: Annotated[
        str | None, Option(help="The split of a TFDS dataset. Default: train.")
    ] = None,
    data_dir: options.DataDir = None,
    steps: options.Steps = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    learn_ranks: Annotated[
        bool,
        Option("--learn-ranks", help="Learn how to divide LRKV's total rank between the layers."),
    ] = False,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    dtype: options.Dtype = None,
    settings: options.Settings = None,
    out: Annotated[
        str | None, Option(help="The run folder. Default: runs/PRESET-ATTENTION.")
    ] = None,
    wandb: Annotated[
        str | None, Option(metavar="PROJECT", help="Also log to this Weights & Biases project.")
    ] = None,
    accept_new_tokens: AcceptNewTokens = False,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Train or fine-tune a language model. Rerun the command to resume.

    Example: kvlab train tiny --attention lrkv --set lrkv.key_rank=4 --out runs/lrkv
    """
    from kvlab.configs.io import combine
    from kvlab.data.hub import at_revision

    source = {"data.text_field": text_field, "data.split": split, "data.tfds_dir": data_dir}
    changes = combine(options.parse_settings(settings, config), source)
    combine(changes, {"data.tokenizer": tokenizer})  # refuses a conflict with --set
    if revision is not None and model is None:
        raise KvlabError("--revision is a revision of the --model. Give one, or leave it out.")
    hosts.join()
    name = Path(model or config or "").name.removesuffix(".yaml")
    name += "-tuned" if model else f"-{attention}" if attention else ""
    run = kvlab.fit(
        config,
        options.one_or_several(data),
        data_weights=options.parse_floats("--data-weights", data_weights) if data_weights else None,
        encoding=encoding,
        model=model and at_revision(model, revision),
        tokenizer=tokenizer,
        add_bos_token=add_bos_token,
        attention=attention,
        steps=steps,
        batch_size=batch_size,
        checkpoint_every=checkpoint_every,
        learn_ranks=learn_ranks or None,
        dtype=dtype,
        settings=changes,
        seed=seed,
        out=out or Path("runs", name),
        mesh=mesh,
        wandb=wandb,
        accept_new_tokens=accept_new_tokens,
    )
    if common.json:
        print_json(run)
    else:
        print(f"Step {run.step}: validation loss {run.val_loss:.4f}, {run.params:,} parameters.")
        print(f"Saved in {run.out}")
