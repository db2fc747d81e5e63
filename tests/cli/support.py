import json

import pytest
import typer

from kvlab.cli.app import app, main


def commands(group=None, name="kvlab"):
    """Yields each command, after the words that call it."""
    for word, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} {word}")
        else:
            yield f"{name} {word}", command


def run(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    assert stopped.value.code == status, captured.err
    return captured


def run_json(capsys, *arguments):
    return json.loads(run(capsys, *arguments, "--json").out)
