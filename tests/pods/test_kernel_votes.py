"""All hosts take the same back end, even if a kernel fails on only one of them."""

import pytest

from tests.pods.support import finish, free_port, start

HOST = """
import sys, jax, numpy as np, kvlab
from jax.sharding import PartitionSpec as P
from kvlab.kernels_pallas import interpret
from kvlab.parallel import votes
from tests.kernels_pallas import faults

kvlab.join_hosts(sys.argv[1], 2, host := int(sys.argv[2]))
traced, votes._LOCAL_WAIT_MS = faults.install("wrong" if host else "none"), 100
summed = jax.shard_map(
    lambda: jax.lax.psum(faults.product(), "data"), in_specs=(), out_specs=P(), check_vma=False
)
with interpret("tpu", check=True):
    if host == 0:  # a program of its own, for which the other host never votes
        faults.product(faults.WEIGHTS[..., :4])
        assert traced.pop() == ("multiply", 8)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        np.testing.assert_allclose(jax.jit(summed)(), 2 * faults.PRODUCT, atol=1e-4)
        votes.hosts.is_joined = lambda: False  # as on a TPU pod, whose hosts need not join
        votes._votes.clear()
        jax.clear_caches()
        jax.eval_shape(summed)
assert ("multiply", 8) not in traced
"""


@pytest.mark.pods
def test_a_kernel_that_fails_on_one_host_serves_on_none(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    caches = [{"KVLAB_CACHE": str(tmp_path / x)} for x in "01"]
    _, errors = finish(*(start("-c", HOST, address, i, env=x) for i, x in enumerate(caches)))
    assert errors.count("falls back to XLA") == 1
    assert "on host 1, its result differs" in errors
