import sys

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from kvlab.kernels_pallas import gated_delta_rule, interpret
from kvlab.kernels_pallas.backend import Backend, choose
from tests.kernels_pallas.delta_rule_oracle import make_inputs
from tests.kernels_pallas.support import need_triton


def compiling_for(platform, devices=1):
    device = AbstractDevice(device_kind=platform, num_cores=1, platform=platform)
    return use_abstract_mesh(AbstractMesh((devices,), ("data",), abstract_device=device))


@pytest.mark.parametrize(
    ("platform", "devices", "name"),
    [("cpu", 1, "xla"), ("tpu", 1, "tpu"), ("gpu", 1, "gpu"), ("tpu", 4, "xla")],
)
def test_the_device_picks_the_implementation(platform, devices, name):
    if name == "gpu":
        need_triton()
    with compiling_for(platform, devices):
        assert choose(None) == Backend(name)


def test_a_jax_without_triton_gets_xla(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    with compiling_for("gpu"):
        assert choose(None) == Backend("xla")
        for ask in (lambda: choose("gpu"), interpret("gpu").__enter__):
            with pytest.raises(ValueError, match=r"install 'jax<0\.12\.2'"):
                ask()


def test_an_old_card_gets_xla(monkeypatch):
    need_triton()

    class T4:
        platform, device_kind, compute_capability = "gpu", "Tesla T4", "7.5"

    monkeypatch.setattr(jax, "local_devices", lambda: [T4])
    with compiling_for("gpu"):
        assert choose(None) == Backend("xla")
        with pytest.raises(ValueError, match="Ampere card or newer, not a Tesla T4"):
            choose("gpu")


@pytest.mark.parametrize(
    ("name", "message"), [("tpu", "cannot run: the device is a cpu"), ("cuda", "Unknown")]
)
def test_a_named_implementation_never_falls_back(name, message):
    with compiling_for("cpu"), pytest.raises(ValueError, match=message):
        choose(name)


def test_the_interpreter_is_not_hidden_by_jits_cache():
    run = jax.jit(lambda inputs: gated_delta_rule(**inputs))
    with compiling_for("cpu"):
        assert "pallas_call" not in str(run.trace(make_inputs(4)).jaxpr)
        with interpret("tpu"):
            assert "pallas_call" in str(run.trace(make_inputs(4)).jaxpr)
