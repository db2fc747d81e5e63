from pathlib import Path

import pytest

from tests.pods.support import ROOT, start


@pytest.mark.pods
def test_the_pool_on_eight_devices():
    tests = Path(__file__).with_name("pool_on_eight_devices.py")
    process = start("-m", "pytest", "-q", "--tb=short", tests, devices=8, cwd=ROOT)
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors
