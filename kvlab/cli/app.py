"""The entry point of the `kvlab` command, which registers the subcommands and reports errors."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable

import typer

from kvlab.cli.chat import chat
from kvlab.cli.command import Command
from kvlab.cli.compare import compare
from kvlab.cli.compress import compress
from kvlab.cli.devices import devices
from kvlab.cli.export import export
from kvlab.cli.frontier import frontier
from kvlab.cli.generate import generate
from kvlab.cli.groups import with_groups
from kvlab.cli.pca import pca
from kvlab.cli.perplexity import perplexity
from kvlab.cli.plan import plan
from kvlab.cli.reasoning import reasoning
from kvlab.cli.recall import recall
from kvlab.cli.routes import record_routes, replay_routes, train_routes
from kvlab.cli.tokenize import tokenize
from kvlab.cli.train import train
from kvlab.cli.train_dynts import train_dynts
from kvlab.cli.train_policy import train_policy
from kvlab.errors import KvlabError
from kvlab.io.files import cache_folder
from kvlab.terminal import PrintableStream, escape_record, printable


def _group(summary: str, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        group.command(cls=Command)(with_groups(command))
    return group


app = _group(
    "Train, compress and evaluate language models that decode in less memory.",
    frontier,
    compare,
    train,
    tokenize,
    train_policy,
    train_dynts,
    generate,
    chat,
    compress,
    pca,
    train_routes,
    record_routes,
    replay_routes,
    export,
    plan,
    devices,
)
app.add_typer(
    _group("Evaluate a model's perplexity, reasoning or recall.", perplexity, reasoning, recall),
    name="eval",
)


def main(arguments: list[str] | None = None) -> None:
    """Runs the command line. Bad input prints one message and exits with status 2."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # XLA's own limit on pinned host memory, 64 GiB, is less than a large model's experts.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "4096")
    _enable_compilation_cache()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what a terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort:  # which prints the warnings of other libraries too
        logging.lastResort.addFilter(escape_record)
    try:
        with contextlib.redirect_stdout(PrintableStream(sys.stdout)):
            app(arguments, prog_name="kvlab")
    except KvlabError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)


def _enable_compilation_cache() -> None:
    """Turns on JAX's persistent compilation cache, through variables that JAX reads on import."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder() / "jax")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2 << 30))
