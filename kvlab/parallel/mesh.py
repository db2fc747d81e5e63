"""Builds a device mesh, and finds the mesh of some arrays or of the function being traced."""

import collections
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from kvlab.errors import KvlabError, unknown

EXPERT_AXIS, CONTEXT_AXIS = "expert", "context"
MESH_AXES = ("data", "fsdp", EXPERT_AXIS, CONTEXT_AXIS, "tensor")  # from the slowest links
MeshLike = Mesh | Mapping[str, int] | str
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    """Builds a mesh with these axis sizes. By default `data` takes the remaining devices."""
    sizes = {"data": max(len(devices) // math.prod(sizes.values()), 1), **sizes}
    if math.prod(sizes.values()) != len(devices):
        stated = ",".join(f"{axis}={size}" for axis, size in sizes.items())
        raise KvlabError(
            f"The mesh {stated} needs {math.prod(sizes.values())} devices, and there are "
            f"{len(devices)}. Choose sizes from {divisors(len(devices))} with that product."
        )
    # Most meshes have no context axis, and code that unpacks the other four need not know of it.
    names = tuple(x for x in MESH_AXES if x != CONTEXT_AXIS or sizes.get(x, 1) > 1)
    grid = _device_grid({axis: sizes.get(axis, 1) for axis in names}, devices)
    return Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))


def slice_sizes(devices: Sequence[Any]) -> list[int]:
    """Returns the number of devices in each TPU slice or GPU node. Slow links join these."""
    return list(collections.Counter(getattr(x, "slice_index", 0) for x in devices).values())


def _device_grid(sizes: Mapping[str, int], devices: Sequence[Any]) -> np.ndarray:
    """Arranges the devices so that only the outermost axes cross from slice to slice."""
    from jax.experimental import mesh_utils

    shape, slices = tuple(sizes.values()), slice_sizes(devices)
    if len(slices) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if len(set(slices)) > 1:
        return np.reshape(devices, shape)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, len(slices) // math.prod(across)))
    if across[0] < len(slices) and devices[0].platform == "tpu":
        logging.getLogger("kvlab").warning(
            "This mesh splits the model over the slow network between the %d slices. If the model "
            "fits one slice, make the data axis a multiple of %d.",
            len(slices),
            len(slices),
        )
    within = [size // count for size, count in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def parse_mesh(mesh: Mapping[str, int] | str) -> dict[str, int]:
    """Returns validated axis sizes from a mapping or a string such as "data=2,fsdp=4"."""
    if not isinstance(mesh, str | Mapping):
        raise KvlabError(f'A mesh is text such as "data=2", a dict or a Mesh, not {mesh!r:.40}.')
    parts = (
        [x.partition("=")[::2] for x in mesh.split(",")] if isinstance(mesh, str) else mesh.items()
    )
    sizes: dict[str, int] = {}
    for axis, size in ((str(axis).strip(), str(size).strip()) for axis, size in parts):
        if axis not in MESH_AXES:
            raise KvlabError(f"{unknown('mesh axis', axis, MESH_AXES)} Write it as data=2,fsdp=4.")
        if not size.isdecimal() or int(size) < 1 or axis in sizes:
            raise KvlabError(f"Give the mesh axis {axis} one size of at least 1, as in {axis}=2.")
        sizes[axis] = int(size)
    return sizes


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def mesh_of(tree: Any) -> Any:
    """Returns the mesh that a pytree's first array is on, or None."""
    return getattr(getattr(jax.tree.leaves(tree)[0], "sharding", None), "mesh", None)


def current_mesh() -> Any:
    """Returns the abstract mesh of the current trace, or None without one or in `on_shards`."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if is_free(mesh) else None


def is_free(mesh: Any) -> bool:
    """Returns whether kvlab may shard over `mesh`: not inside a shard_map or an SPMD vmap."""
    vmapped = jax._src.core.get_axis_env().spmd_axis_names  # JAX has no public way to ask
    return not (mesh.empty or mesh.manual_axes or vmapped)


def with_auto_axes(mesh: Mesh) -> Mesh:
    """Returns the mesh with Auto axis types, so that the compiler shards the intermediates."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def defaults_to_ambient_mesh(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """Makes the mesh set by `jax.set_mesh` the default of the function's `mesh` keyword.

    The function then runs with no mesh set. Training places its arrays on a copy of the mesh with
    automatic axes, and JAX refuses to compute on them while a different mesh is set.
    """

    @functools.wraps(function)
    def wrapped(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if options.get("mesh") is None and not (ambient := jax.sharding.get_mesh()).empty:
            options["mesh"] = ambient
        with jax.set_mesh(None):
            return function(*arguments, **options)

    return wrapped


def unknown_axes(mesh: Any) -> tuple[str, ...]:
    """Returns the mesh axes above size 1 that are not in `MESH_AXES`, and warns once of each."""
    axes = tuple(x for x, size in mesh.shape.items() if x not in MESH_AXES and size > 1)
    for axis in axes:
        _warn_of_unknown_axis(axis)
    return axes


@functools.cache
def _warn_of_unknown_axis(axis: str) -> None:
    logging.getLogger("kvlab").warning(
        "kvlab does not know the mesh axis %r, and splits only the batch along it. To split "
        "anything else, name each axis one of %s.",
        axis,
        ", ".join(MESH_AXES),
    )
