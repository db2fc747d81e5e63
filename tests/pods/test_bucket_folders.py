"""Publishing a folder in a bucket, and finding its last step, against the emulator on loopback."""

import pytest

from tests.pods.support import finish, start
from tests.pods.test_bucket import cloud  # noqa: F401

pytestmark = pytest.mark.extras

PROGRAM = """
import pytest
from kvlab.checkpoints.store import Checkpoints
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.io.staging import new_folder

out = files.as_path("gs://bucket/out")
(rival := out / ".claim-other").write_bytes(b"")
with pytest.raises(KvlabError, match="Another run.*claim-other"), new_folder(out) as partial:
    (partial / "result").write_text("refused")
rival.unlink()
with new_folder(out) as partial:
    (partial / "result").write_text("kept")
assert {x.name: x.read_text() for x in files.entries(out)} == {"result": "kept"}

checkpoints = Checkpoints(files.as_path("gs://bucket/run"))
(checkpoints.folder / "2/commit_success.txt").write_text("done")
metadata = checkpoints.folder / "4/_CHECKPOINT_METADATA"
metadata.write_text('{"commit_timestamp_nsecs": 0}')
assert checkpoints.read_last(int) == 2  # the save of step 4 was interrupted
metadata.write_text('{"commit_timestamp_nsecs": 1}')
with pytest.raises(KvlabError, match="commit_success.txt is missing.*step 2"):
    checkpoints.read_last(int)
"""


def test_a_rivals_claim_and_a_lost_commit_marker_are_refused(cloud, tmp_path):  # noqa: F811
    finish(start("-c", PROGRAM, env=cloud | {"KVLAB_CACHE": str(tmp_path)}))
