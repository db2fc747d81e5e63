"""Random shapes, on the device's own back ends. The other kernel tests run without Hypothesis."""

import numpy as np
import pytest

from tests.kernels_pallas import decode_oracle, delta_rule_oracle

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

pytestmark = pytest.mark.slow
quick = hypothesis.settings(max_examples=5, deadline=None, derandomize=True, database=None)


@quick
@hypothesis.given(
    runs=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), min_size=1, max_size=5),
    shape=st.fixed_dictionaries(
        {
            "per_channel": st.booleans(),
            "heads": st.integers(1, 3),
            "key": st.integers(2, 40),
            "value": st.integers(2, 70),
        }
    ),
)
def test_delta_rule(runs, shape):
    ids = np.repeat(*zip((1, 1), *runs, strict=True))[None]
    inputs = delta_rule_oracle.make_inputs(ids.shape[1], **shape)
    delta_rule_oracle.check(None, inputs, ids)


@hypothesis.settings(quick, max_examples=10)
@hypothesis.given(
    form=st.sampled_from(decode_oracle.FORMS),
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=3),
    spare=st.integers(1, 100),
    groups=st.integers(1, 4),
    group_size=st.integers(1, 3),
    widths=st.fixed_dictionaries(
        {
            "key": st.integers(1, 20).map(lambda half: 2 * half),
            "value": st.integers(1, 40),
            "rank": st.integers(1, 20),
        }
    ),
)
def test_decode(form, lengths, spare, groups, group_size, widths):
    case = decode_oracle.make_case(
        form, lengths, max(lengths) + spare, heads=groups * group_size, groups=groups, **widths
    )
    decode_oracle.check(None, *case, lengths)
