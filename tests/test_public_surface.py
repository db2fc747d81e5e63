"""All that kvlab promises to keep. `python -m tests.test_public_surface` prints it."""

import inspect
import subprocess
import sys
from pathlib import Path

import typer

import kvlab
from kvlab import attention, kernels_pallas, retention
from kvlab.cli.app import app


def commands(group=None, name="kvlab"):
    for word, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} {word}")
        else:
            yield f"{name} {word}", command


def surface():
    def described(x):
        default = "" if x.default is x.empty else "="
        return ("*" if x.kind is x.KEYWORD_ONLY else "") + x.name + default

    for module in (kvlab, attention, retention, kernels_pallas):
        for name in sorted(module.__all__):
            offered = getattr(module, name)
            signature = inspect.signature(offered.__init__ if inspect.isclass(offered) else offered)
            arguments = (described(x) for x in signature.parameters.values() if x.name != "self")
            yield f"{module.__name__}.{name}({', '.join(arguments)})"
    for name, command in commands():
        yield " ".join([name, *sorted(x.opts[0] for x in command.params)])


def test_the_surface_is_the_listed_one():
    """After a release a line may gain optional arguments, and may lose nothing."""
    assert (
        list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    )


def test_every_command_has_an_example_of_itself():
    for name, command in commands():
        assert f"Example: {name} " in command.help


def test_help_imports_nothing_slow():
    code = "import sys, kvlab.cli.app; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"jax", "numpy", "pydantic", "matplotlib", "yaml"} & set(loaded.stdout.split())


if __name__ == "__main__":
    print(*surface(), sep="\n")
