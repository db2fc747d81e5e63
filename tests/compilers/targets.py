"""Lowers and compiles for accelerators that this machine lacks. That never shows their speed."""

import contextlib
import multiprocessing
import os
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from kvlab.kernels_pallas.backend import for_installed_libtpu

TPUS = {"v5e": "v5e:2x2", "v6e": "v6e:2x2"}
GPUS = {
    "A100": (108, 166912, 167936, "major: 8"),
    "B200": (148, 232448, 233472, "major: 10 feature_extension: ACCELERATED_FEATURES"),
    "H100": (132, 232448, 233472, "major: 9 feature_extension: ACCELERATED_FEATURES"),
    "L4": (58, 101376, 102400, "major: 8 minor: 9"),  # the least shared memory since Ampere
}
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


def _gpu_description(name):
    """Bandwidth, clock and memory sizes are placeholders, which no check depends on."""
    cores, per_block, per_core, capability = GPUS[name]
    return f"""
    gpu_device_info {{
      threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
      shared_memory_per_block: 49152 shared_memory_per_block_optin: {per_block}
      shared_memory_per_core: {per_core} core_count: {cores} fpus_per_core: 128
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      memory_bandwidth: 2000000000000 l2_cache_size: 41943040 clock_rate_ghz: 1.5
      device_memory_size: 80000000000 cuda_compute_capability {{ {capability} }}
    }}
    platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
    device_description_str: "NVIDIA {name}"
    """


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
        traced = jax.jit(function).trace(*(_replicated(arguments, made) if mesh else arguments))
        return traced.lower(lowering_platforms=(made.abstract_device.platform,))


def kernel_names(lowered):
    """Of its Pallas and cuDNN calls. Megablox names none, so its functions' names stand in."""
    names = set(re.findall(r"@__cudnn\$(\w+)", text := lowered.as_text()))
    for function in text.split("func.func ")[1:]:
        for name in re.findall(r'@(?:tpu_custom_call|\S*triton)\S*\(.*name = "(\w+)"', function):
            name = re.search("@([a-z_]*[a-z])", function)[1] if name == "kernel" else name
            names.add(name.partition("_segmented")[0])
    return names


def _replicated(arguments, mesh):
    placed = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arguments
    )


def compile_for(target, function, *arguments, donate=(), mosaic=False):
    """Takes arguments that are only shapes."""
    if target in TPUS:
        topology = topologies.get_topology_desc(TPUS[target], "tpu")
    else:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_gpu_description(target), topology="1x1x1"
        )
    mesh = Mesh(np.array(topology.devices[:1]), ("data",))
    arguments = _replicated(arguments, mesh)
    # Without the default device, Mosaic GPU compiles for an H100 whatever the topology says.
    device = jax.default_device(topology.devices[0]) if mosaic else contextlib.nullcontext()
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), for_installed_libtpu(), device:
        return jax.jit(function, donate_argnums=donate).lower(*arguments).compile()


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
