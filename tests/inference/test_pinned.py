import json

import numpy as np
import pytest

from tests.inference import pinned


@pytest.mark.slow
@pytest.mark.parametrize("name", pinned.CASES)
def test_tokens_kept_positions_and_bytes_are_the_recorded_ones(name):
    found = pinned.results(*pinned.CASES[name])
    expected = json.loads(pinned.RECORDED.read_text())[name]
    # Another CPU may round a cached value to the next code.
    tolerance = 2e-2 if pinned.CASES[name][2] else 1e-4
    np.testing.assert_allclose(found.pop("logprobs"), expected.pop("logprobs"), atol=tolerance)
    assert found == expected
