"""The `pallas_call` wrapper that all Triton kernels use."""

from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kvlab.kernels_pallas.blocks import Launch


def call(
    kernel: Callable[..., None], name: str, launch: Launch, interpret: bool, **layout: Any
) -> Callable[..., Any]:
    """Wraps `kernel` in a `pallas_call` with the launch's warps and pipeline stages."""
    params = pltriton.CompilerParams(num_warps=launch.warps, num_stages=launch.stages)
    return pl.pallas_call(kernel, name=name, compiler_params=params, interpret=interpret, **layout)
