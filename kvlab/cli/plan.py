"""`kvlab plan`: estimates a training run's memory and FLOPs on a TPU pod."""

import os
from typing import Annotated

from typer import Argument, Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json


def plan(
    *,
    config: Annotated[
        str, Argument(metavar="PRESET_OR_YAML", help="A preset, such as lrkv-6.3b, or a YAML file.")
    ],
    topology: Annotated[str, Option(help="TPU topology, such as v5e:16x16 or tpu7x:4x4x4.")],
    attention: options.Attention = None,
    batch_size: options.BatchSize = None,
    dtype: options.Dtype = None,
    cache_dtype: options.CacheDtype = None,
    settings: options.Settings = None,
    mesh: options.Mesh = None,
    common: groups.Common,
) -> None:
    """Report whether training fits a TPU pod's memory, by compiling the step without the pod.

    Example: kvlab plan lrkv-6.3b --attention lrkv --topology v5e:16x16
    """
    os.environ["JAX_PLATFORMS"] = "cpu"
    changes = options.parse_settings(settings, config)
    result = kvlab.plan(
        config,
        topology,
        attention=attention,
        batch_size=batch_size,
        dtype=dtype,
        cache_dtype=cache_dtype,
        settings=changes,
        mesh=mesh,
    )
    if common.json:
        print_json(result)
        return
    axes = ",".join(f"{axis}={size}" for axis, size in result.mesh.items())
    remedy = "does not fit: try train.remat, a lower train.microbatch_size or more chips"
    stored = f", as {cache_dtype}" if cache_dtype else ""
    print(
        f"{result.params:,} parameters on {result.devices} devices ({axes})\n"
        f"Memory per device: {result.bytes_per_device / 2**30:.2f} of "
        f"{result.memory_per_device / 2**30:.2f} GiB, which {'fits' if result.fits else remedy}\n"
        f"FLOPs per step: {result.flops_per_step:.3g}, in {result.microbatches} microbatches\n"
        f"KV cache per sequence: {result.cache_bytes_per_sequence / 2**20:,.1f} MiB{stored}\n"
        "The step was compiled, not run."
    )
