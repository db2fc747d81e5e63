"""`kvlab train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import kvlab
from kvlab.cli import options
from kvlab.cli.output import print_json


def train(
    config: Annotated[str | None, Argument(metavar="PRESET_OR_YAML", help="Such as tiny.")] = None,
    model: Annotated[str | None, Option(help="Start from this hub model or folder.")] = None,
    tokenizer: options.Tokenizer = None,
    attention: Annotated[str | None, Option(help="A variant or a hybrid, such as mla.")] = None,
    data: options.Data = None,
    steps: options.Steps = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    dtype: options.Dtype = None,
    settings: options.Settings = None,
    out: Annotated[str | None, Option(help="Default: runs/PRESET-ATTENTION.")] = None,
    plugins: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Train a language model. The same command again resumes it.

    Example: kvlab train tiny --attention lrkv --set lrkv.key_rank=4 --out runs/lrkv
    """
    name = Path(model or config or "").name.removesuffix(".yaml")
    name += "-tuned" if model else f"-{attention}" if attention else ""
    run = kvlab.fit(
        config,
        data,
        model=model,
        tokenizer=tokenizer,
        attention=attention,
        steps=steps,
        batch_size=batch_size,
        checkpoint_every=checkpoint_every,
        dtype=dtype,
        settings=options.parse_settings(settings),
        seed=seed,
        out=out or Path("runs", name),
    )
    if json:
        print_json(run)
    else:
        print(f"Step {run.step}: validation loss {run.val_loss:.4f}, {run.params:,} parameters.")
        print(f"Saved in {run.out}")
