"""`kvlab tokenize`: prepares a corpus for training."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json


def tokenize(
    *,
    data: Annotated[list[str], Option(help=options.DATA_HELP)],
    out: Annotated[str, Option(help="A new folder, which kvlab train then takes as --data.")],
    tokenizer: Annotated[
        str, Option(help="A Hub name, a model's folder or a tokenizer.json.")
    ] = "bytes",
    add_bos_token: options.AddBosToken = None,
    text_field: options.TextField = "text",
    encoding: options.Encoding = "utf-8",
    split: Annotated[str, Option(help="The split of a TFDS dataset.")] = "train",
    data_dir: options.DataDir = None,
    val_share: Annotated[float, Option(help="The share that is held out for validation.")] = 0.05,
    common: groups.Common,
) -> None:
    """Tokenise a corpus once, into files that training reads from a disk or a bucket.

    Example: kvlab tokenize --data corpus/ --tokenizer openai-community/gpt2 --out tokens
    """
    result = kvlab.tokenize(
        options.one_or_several(data),
        out,
        tokenizer=tokenizer,
        add_bos_token=add_bos_token,
        text_field=text_field,
        encoding=encoding,
        split=split,
        data_dir=data_dir,
        val_share=val_share,
    )
    if common.json:
        print_json(result)
    else:
        print(
            f"Wrote {result.train_tokens:,} training and {result.validation_tokens:,} validation "
            f"tokens to {result.out}"
        )
