"""Other libraries' kernels (peers) for the same cases, where they are installed and can run."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvlab.kernels_pallas.checks import with_gradients


def installed(module: str) -> bool:
    """Returns whether a peer library can be imported, and prints that it did not run if not."""
    if not (found := importlib.util.find_spec(module) is not None):
        print(f"{module} did not run: it is not installed.", flush=True)
    return found


def fla_kda(bounded: bool, backward: bool, *inputs: Array) -> Callable[[], Any]:
    """Returns a call of flash-linear-attention's KDA kernel that shares the inputs' memory.

    `bounded` promises the kernel that every log decay is above -5.
    """
    import torch

    tensors = [torch.from_dlpack(x).requires_grad_(backward) for x in jax.block_until_ready(inputs)]

    def run() -> Any:
        from fla.ops.kda import chunk_kda

        *tokens, state = tensors
        found = chunk_kda(*tokens, initial_state=state, output_final_state=True, safe_gate=bounded)
        outputs = [x.detach() for x in found]
        return (outputs, torch.autograd.grad(found, tensors, outputs)) if backward else outputs

    return run


def wait(result: Any) -> Any:
    """Blocks until a JAX or PyTorch result has been computed, and returns the result."""
    if isinstance(jax.tree.leaves(result)[0], jax.Array):
        return jax.block_until_ready(result)
    import torch

    torch.cuda.synchronize()
    return result


def as_jax(result: Any) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.from_dlpack(x), result)


def cudnn(q: Array, k: Array, v: Array, _: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def peers(name: str, inputs: tuple) -> dict[str, Callable[[], Any]]:
    """Returns a call of each peer that runs the row of `benchmarks.accelerator` with this name."""
    on_gpu, backward = jax.default_backend() == "gpu", name.endswith("backward")
    found: dict[str, Callable[[], Any]] = {}

    def add(peer: str, function: Callable[..., Any]) -> None:
        function = functools.partial(with_gradients, function) if backward else function
        found[peer] = functools.partial(jax.jit(function), *inputs)

    is_kda = name in ("KDA", "KDA, with backward")
    if is_kda and not on_gpu:
        print("fla did not run: it needs a GPU.", flush=True)
    elif is_kda and installed("fla"):
        found["fla"] = fla_kda(False, backward, *inputs)
        found["fla, bounded gate"] = fla_kda(True, backward, *inputs)
    if name.startswith("Causal, one document") and on_gpu:
        add("cuDNN", cudnn)
    if name in ("Experts", "Experts, 8 rows"):
        add("ragged_dot", lax.ragged_dot)
    for peer, work in list(found.items()):
        try:
            wait(work())
        except Exception as error:  # ragged_dot, for one, may multiply every row by every group
            print(f"{peer} did not run: {error!r:.300}")
            del found[peer]
    return found
