from pathlib import Path

import pytest

from tests.pods.support import ROOT, start

pytestmark = pytest.mark.pods


def test_on_eight_devices():
    tests = Path(__file__).with_name("on_eight_devices.py")
    # An interpreted kernel holds a thread while it waits for a copy, which needs another.
    threads = {"PJRT_NPROC": "24"}
    process = start("-m", "pytest", "-q", "--tb=short", tests, devices=8, cwd=ROOT, env=threads)
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors
