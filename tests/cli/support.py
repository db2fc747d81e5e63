import json

import pytest

from kvlab.cli.app import main


def run(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    assert stopped.value.code == status, captured.err
    return captured


def run_json(capsys, *arguments):
    return json.loads(run(capsys, *arguments, "--json").out)
