"""Appending to a log in a bucket, against the emulator on loopback."""

import pytest

from tests.pods.support import finish, start
from tests.pods.test_bucket import cloud  # noqa: F401

pytestmark = pytest.mark.extras

APPEND = """
from kvlab.io import files

log, uploaded = files.as_path("gs://bucket/log.jsonl"), []
write = type(log).write_bytes
type(log).write_bytes = lambda path, content: uploaded.append(len(content)) or write(path, content)
for row in range(5):
    files.append_log(log, {"row": row})
assert files.read_log(log) == [{"row": row} for row in range(5)]
assert sum(uploaded) == len(log.read_bytes()), uploaded
"""


def test_each_row_is_uploaded_once(cloud):  # noqa: F811
    finish(start("-c", APPEND, env=cloud))
