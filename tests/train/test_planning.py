"""What `plan` does around the TPU compiler, for which a stand-in answers here."""

from types import SimpleNamespace

import pytest
from jax.experimental import topologies

from kvlab.train import planning
from kvlab.train.chips import USABLE_GIB


@pytest.mark.parametrize(
    ("topology", "kind", "limit"),
    [
        ("tpu7x:2x2x1", "TPU7x", 94.74),
        ("v6e:2x2", "TPU v6 lite", 31.25),
        ("v4:2x2x1", "TPU v4", 30.75),
    ],
)
def test_a_topology_reaches_libtpu_and_has_the_limit_that_it_states(
    monkeypatch, topology, kind, limit
):
    pods = {topology: SimpleNamespace(devices=[kind])}
    monkeypatch.setattr(planning, "require_extra", lambda *_: None)
    monkeypatch.setattr(topologies, "get_topology_desc", lambda name, _: pods[name])
    assert [USABLE_GIB[x] for x in planning._devices(topology)] == [limit]
