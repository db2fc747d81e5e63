"""The `kvlab` command."""

import os
import sys

import typer

from kvlab.cli.compare import compare
from kvlab.cli.generate import generate
from kvlab.cli.train import train
from kvlab.errors import KvlabError

app = typer.Typer(
    help="Language models that decode in less memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (compare, train, generate):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(arguments, prog_name="kvlab")
    except KvlabError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
