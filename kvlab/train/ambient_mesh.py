"""Lets the training functions be called inside `with jax.set_mesh(...)`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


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
