"""`kvlab plan`, through the real TPU compiler."""

import json

import pytest

from tests.pods.support import finish, start

pytestmark = pytest.mark.tpu_compiler


def plan(*arguments):
    return json.loads(finish(start("-m", "kvlab", "plan", *arguments, "--json"))[0])


def test_lrkv_6_3b_fits_a_v5e_pod():
    result = plan("lrkv-6.3b", "--attention", "lrkv", "--topology", "v5e:16x16")
    assert (result["devices"], result["fits"]) == (256, True)
    assert result["pallas_kernels"] >= 3
    assert result["bytes_per_device"] < result["params"]  # no chip holds half a bf16 copy
    assert result["cache_bytes_per_sequence"] == 2048 * 32 * 2 * (128 + 32 * 54) * 2
    assert result["flops_per_step"] == pytest.approx(6 * result["params"] * 256 * 2048, rel=0.06)


def test_linear_layers_and_experts_compile_on_every_axis():
    layers = ("--attention", "kimi-linear", "--set", "num_layers=2")
    result = plan(
        "tiny-moe", *layers, "--topology", "v5p:2x2x2", "--mesh", "fsdp=2,expert=2,tensor=2"
    )
    assert result["fits"]
    assert result["pallas_kernels"] >= 7


def test_a_job_that_is_too_large_is_told_so():
    sizes = ("num_layers=1", "width=4096", "mlp_width=1048576", "train.optimizer=adamw")
    result = plan("tiny", "--topology", "v5e:2x2", *(f"--set={size}" for size in sizes))
    assert not result["fits"]
    assert result["bytes_per_device"] > 3 * 4 * result["params"] / 4 > result["memory_per_device"]


def test_an_unknown_topology_gets_examples():
    command = start("-m", "kvlab", "plan", "tiny", "--topology", "v5e-256")
    assert "v5e:16x16" in finish(command, status=2)[1]
