"""gs:// paths, against an emulator on loopback."""

import json

import pytest

from tests.pods.support import finish, free_port, start

pytestmark = pytest.mark.extras

RIVALS = """
from kvlab.checkpoints.run_folder import RunFolder

first, second = (RunFolder("gs://bucket/contested", {}, {}) for _ in range(2))
with first.claim(), second.claim():
    second.before_saving()
    print("The second goes on.")
    first.before_saving()
"""


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """An environment with no credentials, in which every Google address is the emulator's."""
    from gcp_storage_emulator.server import create_server

    server = create_server(
        "127.0.0.1", port := free_port(), in_memory=True, default_bucket="bucket"
    )
    server.start()
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    address = f"127.0.0.1:{port}"
    yield {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        **dict.fromkeys(("HOME", "CLOUDSDK_CONFIG"), str(tmp_path)),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "*"),
        "NO_GCE_CHECK": "True",
        "FSSPEC_GCS_TOKEN": "anon",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    server.stop()


def test_a_run_saves_to_a_bucket_and_is_found_there_again(job, cloud):
    command = (*job, "--steps", 6, "--checkpoint-every", 2, "--out", "gs://bucket/run")
    (first, progress), (again, no_progress) = (finish(start(*command, env=cloud)) for _ in range(2))
    assert json.loads(first)["out"] == "gs://bucket/run"
    assert again == first
    assert "validation loss" in progress
    assert "validation loss" not in no_progress


def test_of_two_runs_in_one_bucket_folder_the_older_stops(cloud):
    output, errors = finish(start("-c", RIVALS, env=cloud), status=1)
    assert "The second goes on." in output
    assert "Another run has taken over" in errors
