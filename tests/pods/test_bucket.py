"""gs:// paths, against an emulator on loopback."""

import http.server
import json
import threading
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.pods.support import finish, free_port, start, start_hosts

pytestmark = pytest.mark.extras

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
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


def test_of_two_runs_in_one_bucket_folder_the_older_stops(cloud):
    output, errors = finish(start("-c", RIVALS, env=cloud), status=1)
    assert "The second goes on." in output
    assert "Another run has taken over" in errors


def call(cloud, path, method="GET"):
    """The emulator's JSON API, which no client caches."""
    url = f"{cloud['STORAGE_EMULATOR_HOST']}/storage/v1/b/bucket/{path}"
    with DIRECT.open(urllib.request.Request(url, method=method)) as response:
        return response.read()


def names_in(cloud):
    return sorted(item["name"] for item in json.loads(call(cloud, "o"))["items"])


def delete(cloud, name):
    call(cloud, f"o/{urllib.parse.quote(name, safe='')}", "DELETE")


def test_two_hosts_resume_after_a_kill_in_mid_save(job, cloud):
    """A checkpoint that lacks only its marker is kept, and one that is half written is deleted."""
    command = (*job, "--steps", 6, "--checkpoint-every", 2, "--out", "gs://bucket/run")
    command += ("--set", "train.keep_checkpoints=3")
    first = finish(*start_hosts(2, *command, env=cloud))[0]
    for name in ("4/commit_success.txt", "6/commit_success.txt", "6/_CHECKPOINT_METADATA"):
        delete(cloud, f"run/checkpoints/{name}")
    again, progress = finish(*start_hosts(2, *command, env=cloud))
    assert again == first
    assert json.loads(first)["out"] == "gs://bucket/run"
    assert "validation loss" in progress
    names = names_in(cloud)
    assert "run/checkpoints/6/commit_success.txt" in names
    assert [any(f"/damaged-{step}-" in name for name in names) for step in (4, 6)] == [True, False]


def test_outputs_reach_the_bucket_and_not_the_disk(cloud, tmp_path):
    finish(start("-m", "tests.pods.in_a_bucket", env=cloud, cwd=tmp_path))
    assert not list(tmp_path.glob("gs*"))
    assert names_in(cloud)


@pytest.fixture
def forbidding(cloud):
    """The address of a front to the emulator, which forbids reading the files of step 6."""

    class Front(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = 403, {}, b'{"error": {"message": "Forbidden"}}'
            if "checkpoints/6/weights/" not in urllib.parse.unquote(self.path):
                wanted = {key: x for key, x in self.headers.items() if key.lower() == "range"}
                url = cloud["STORAGE_EMULATOR_HOST"] + self.path
                try:
                    reply = DIRECT.open(urllib.request.Request(url, headers=wanted))
                except urllib.error.HTTPError as error:
                    reply = error
                with reply:
                    status, headers, body = reply.status, reply.headers, reply.read()
            self.send_response(status)
            for key, value in headers.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_in_a_bucket_a_lost_file_is_damage_and_a_forbidden_one_is_not(job, cloud, forbidding):
    command = (*job, "--steps", 6, "--checkpoint-every", 2, "--out", "gs://bucket/run")
    first, before = finish(start(*command, env=cloud))[0], names_in(cloud)
    generate = ("-m", "kvlab", "generate", "--model", "gs://bucket/run", "--prompt", "Line")
    for client in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):  # gcsfs, and TensorStore
        errors = finish(start(*generate, env=cloud | {client: forbidding}), status=2)[1]
        assert "Cannot re" in errors
        assert "damaged" not in errors
    assert names_in(cloud) == before
    delete(cloud, "run/checkpoints/6/weights/manifest.ocdbt")
    again, errors = finish(start(*command, env=cloud))
    assert again == first
    assert "Falling back to step 4" in errors
    assert any("/damaged-6-" in name for name in names_in(cloud))
