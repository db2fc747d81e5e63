"""Fixtures that import the manual's merging policy and 2-bit format, as a user's files."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from kvlab.configs.cache_dtypes import FORMATS
from kvlab.retention.base import POLICIES


def example(page, name):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    (code,) = [x for x in re.findall(r"(?ms)^```python\n(.*?)^```", text) if f'("{name}")' in x]
    assert len(code.splitlines()) < 50
    return code


def _registered(page, name, registry, folder):
    (path := folder / f"manual_{name}.py").write_text(example(page, name))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    registry.pop(name, None)  # the test of the whole page may have left its own
    spec.loader.exec_module(module)
    yield registry[name]
    del registry[name], sys.modules[path.stem]


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    yield from _registered("retention.md", "merging", POLICIES, tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="module")
def int2(tmp_path_factory):
    yield from _registered("quantisation.md", "int2", FORMATS, tmp_path_factory.mktemp("plugin"))
