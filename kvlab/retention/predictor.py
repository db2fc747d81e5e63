"""DynTS's importance predictor, and its folder."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jaxtyping import Array, Float

from kvlab.errors import KvlabError
from kvlab.files import read_versioned, write_bytes, write_versioned
from kvlab.kernels_pallas.tiles import einsum

FORMAT_VERSION = 1
_RECORD, _WEIGHTS = "predictor.json", "predictor.safetensors"


class Predictor(nnx.Module):
    """From a token's last hidden state to the attention that the answer will pay it."""

    def __init__(self, width: int, model: str, answer_marker: str, rngs: nnx.Rngs) -> None:
        self.model, self.answer_marker = model, answer_marker  # `model` is its fingerprint
        widths = itertools.pairwise((width, 2 * width, max(width // 2, 1), 1))
        self.layers = nnx.List(nnx.Linear(*pair, use_bias=False, rngs=rngs) for pair in widths)
        # Real models' states are tens of times larger than a new layer expects.
        self.input_scale = nnx.Param(jnp.ones(width))

    def __call__(self, hidden: Float[Array, "*rows width"]) -> Float[Array, "*rows"]:
        x = hidden * jax.lax.stop_gradient(self.input_scale[...])
        for layer in self.layers:
            x = jax.nn.softplus(einsum("...i,io->...o", x, layer.kernel[...], jnp.float32))
        return x[..., 0]


def save_predictor(predictor: Predictor, folder: Path) -> None:
    arrays = {str(n): np.asarray(layer.kernel[...]) for n, layer in enumerate(predictor.layers)}
    arrays["input_scale"] = np.asarray(predictor.input_scale[...])
    write_bytes(folder / _WEIGHTS, safetensors.numpy.save(arrays))
    record = {"model": predictor.model, "answer_marker": predictor.answer_marker}
    write_versioned(folder / _RECORD, record, FORMAT_VERSION)


def load_predictor(folder: str | Path) -> Predictor:
    folder = Path(folder).expanduser()
    if not (folder / _RECORD).is_file():
        raise KvlabError(f"Found no predictor in {folder}. Make one with kvlab train-dynts.")
    record = read_versioned(folder / _RECORD, FORMAT_VERSION)
    try:
        arrays = safetensors.numpy.load_file(folder / _WEIGHTS)
        width = len(arrays["input_scale"])
        predictor = jax.eval_shape(
            lambda: Predictor(width, record["model"], record["answer_marker"], nnx.Rngs(0))
        )
        predictor.input_scale = nnx.Param(jnp.asarray(arrays["input_scale"]))
        for n, layer in enumerate(predictor.layers):
            layer.kernel = nnx.Param(jnp.asarray(arrays[str(n)]))
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise KvlabError(f"{folder} is damaged ({error}). Run kvlab train-dynts again.") from error
    return predictor
