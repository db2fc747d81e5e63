"""Lowers and compiles for accelerators that this machine lacks. That never shows their speed."""

import contextlib
import multiprocessing
import os
import re
from unittest import mock

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from benchmarks.kernels.compiling import TPUS, replicated

TPU_KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}
every_tpu = [pytest.param(name, marks=pytest.mark.tpu_compiler) for name in TPUS]

_TIME_LIMIT_S = 600
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # its lock guards chips, and none is used
    "XLA_FLAGS": "",
}


@contextlib.contextmanager
def tracing_for(target, mesh=None, axis_type=AxisType.Auto):
    """Needs no libtpu and no CUDA. For an NVIDIA card it pretends that cuDNN is installed."""
    sizes, platform = mesh or {}, "tpu" if target in TPUS else "cuda"
    kind = TPU_KINDS.get(target, f"NVIDIA {target}")
    device = AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    types = (axis_type,) * len(sizes)
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), types, abstract_device=device)
    cudnn = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    with jax.sharding.use_abstract_mesh(mesh), mock.patch(cudnn, return_value=91000):
        yield mesh


def lower_for(target, function, *arguments, mesh=None, axis_type=AxisType.Auto):
    """Takes arguments that are only shapes."""
    # cuDNN's partitioning rule asks for devices, but does not use them inside a shard_map.
    check = "jax._src.dispatch.jaxpr_has_prim_requiring_devices"
    no_devices = mock.patch(check, return_value=False) if mesh else contextlib.nullcontext()
    with tracing_for(target, mesh, axis_type) as made, no_devices:
        traced = jax.jit(function).trace(*(replicated(arguments, made) if mesh else arguments))
        return traced.lower(lowering_platforms=(made.abstract_device.platform,))


def kernel_names(lowered):
    """Of its Pallas and cuDNN calls. Megablox names none, so its functions' names stand in."""
    names = set(re.findall(r"@__cudnn\$(\w+)", text := lowered.as_text()))
    for function in text.split("func.func ")[1:]:
        for name in re.findall(r'@(?:tpu_custom_call|\S*triton)\S*\(.*name = "(\w+)"', function):
            name = re.search("@([a-z_]*[a-z])", function)[1] if name == "kernel" else name
            names.add(name.partition("_segmented")[0])
    return names


def isolated(function, *arguments):
    """Calls it in a new process, because a bad kernel can abort or hang its compiler."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _OFFLINE.items():
            patch.setitem(os.environ, name, value)
        process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
        process.start()
    process.join(_TIME_LIMIT_S)
    timed_out = process.is_alive()
    process.kill()
    assert not timed_out, f"no answer in {_TIME_LIMIT_S} s"
    assert process.exitcode == 0, "see the captured standard error"
