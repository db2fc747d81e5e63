import pytest

import kvlab
from tests.support import TEXT, trainable_config


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A working folder that holds text.txt and small.yaml."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    kvlab.write_config(trainable_config(), "small.yaml")
    return tmp_path
