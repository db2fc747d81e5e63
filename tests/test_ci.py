"""CI goes on without libtpu if the package index refuses it, and in no other case."""

import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci/install-libtpu"


@pytest.mark.extras
@pytest.mark.parametrize(("status", "exit_code"), [(403, 3), (404, 1), (503, 1)])
def test_only_a_refusal_counts_as_one(status, exit_code):
    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"http://127.0.0.1:{server.server_port}/simple",
            **{f"PIP_{x}": "1" for x in ("DRY_RUN", "IGNORE_INSTALLED", "NO_CACHE_DIR")},
            **{"PIP_RETRIES": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        }
        result = subprocess.run(["bash", SCRIPT], env=environment, capture_output=True, timeout=120)
        server.shutdown()
    assert result.returncode == exit_code, result.stderr
