"""ExpertFlow's route predictor, and how it is saved and loaded."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from kvlab.attention import Context
from kvlab.configs.config import Config
from kvlab.errors import KvlabError
from kvlab.io import files
from kvlab.io.array_files import first_not_finite, read_arrays, write_arrays
from kvlab.layers.norms import RMSNorm
from kvlab.model.block import Block
from kvlab.model.decoder import Decoder
from kvlab.model.weights import named_arrays, with_arrays

FORMAT_VERSION = 1
WINDOW = 16  # the tokens that a prediction sees, its own included
_RECORD, _WEIGHTS = "route-predictor.json", "route-predictor.safetensors"
_BODY = Config(num_layers=2, width=128, num_heads=4, head_dim=32, mlp_width=512)


class RoutePredictor(nnx.Module):
    """A small transformer that predicts every layer's experts from the input tokens alone.

    It reads the language model's own embeddings, so it generalises to tokens unseen in training.
    """

    def __init__(self, width: int, layers: int, experts: int, model: str, rngs: nnx.Rngs) -> None:
        self.model, self.layers, self.experts = model, layers, experts  # `model` is its fingerprint
        self.input_norm, self.output_norm = RMSNorm(width, 1e-12), RMSNorm(_BODY.width, 1e-6)
        self.inward = nnx.Linear(width, _BODY.width, rngs=rngs)
        self.blocks = nnx.List(Block(_BODY, i, "float32", rngs) for i in range(_BODY.num_layers))
        self.outward = nnx.Linear(_BODY.width, layers * experts, rngs=rngs)

    def embed(self, table: Array, tokens: Array) -> Array:
        """Embeds tokens at the predictor's width. Token -1 is padding before a text's start."""
        rows = table[tokens].astype(jnp.float32) * (tokens >= 0)[..., None]
        return self.inward(self.input_norm(rows))

    def mix(self, x: Float[Array, "row window width"]) -> Array:
        ones = jnp.ones(x.shape[:2], jnp.int32)
        for block in self.blocks:
            x = block(x, Context(ones.cumsum(axis=1), ones))[0]
        return x

    def logits(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows layer expert"]:
        return self.outward(self.output_norm(x)).reshape(*x.shape[:-1], self.layers, self.experts)


@jax.jit
def predict(
    predictor: RoutePredictor, table: Array, tokens: Int[Array, "batch lead_and_time"]
) -> Float[Array, "batch time layer expert"]:
    """Returns each expert's probability of use, for all but each row's first WINDOW - 1 tokens."""

    def of_row(row: Array) -> Array:
        windows = np.arange(len(row) - WINDOW + 1)[:, None] + np.arange(WINDOW)
        return predictor.logits(predictor.mix(predictor.embed(table, row)[windows])[:, -1])

    rows_at_once = max(256 // (tokens.shape[1] - WINDOW + 1), 1)
    return jax.nn.sigmoid(jax.lax.map(of_row, tokens, batch_size=rows_at_once))


def save_route_predictor(predictor: RoutePredictor, folder: Path) -> None:
    write_arrays(folder / _WEIGHTS, named_arrays(predictor))
    files.write_versioned(folder / _RECORD, {"model": predictor.model}, FORMAT_VERSION)


def new_predictor(model: Decoder, fingerprint: str, seed: int) -> RoutePredictor:
    config = model.config
    layers = sum(map(config.moe.is_sparse, range(config.num_layers)))
    return RoutePredictor(config.width, layers, config.moe.num_experts, fingerprint, nnx.Rngs(seed))


def predictor_for(model: Decoder, given: RoutePredictor | str | Path) -> RoutePredictor:
    """Returns the predictor, loaded if given as a folder. Refuses one trained for another model."""
    if isinstance(given, RoutePredictor):
        _check_owner(given.model, model)
        if name := first_not_finite(named_arrays(given)):
            raise KvlabError(
                f"The route predictor's weight {name!r} holds NaN or infinity. Train it again."
            )
        return given
    if not files.is_file((folder := files.as_path(given)) / _RECORD):
        raise KvlabError(f"Found no {_RECORD} in {given}. Make one with kvlab train-routes.")
    owner = files.read_versioned(folder / _RECORD, FORMAT_VERSION).get("model", "")
    _check_owner(owner, model)
    arrays, _ = read_arrays(path := folder / _WEIGHTS, "Train it again.")
    abstract = jax.eval_shape(lambda: new_predictor(model, owner, 0))
    if jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, named_arrays(abstract)):
        raise KvlabError(f"{path} does not belong to the {_RECORD} beside it. Train it again.")
    return with_arrays(abstract, jax.tree.map(jnp.asarray, arrays))


def _check_owner(fingerprint: str, model: Decoder) -> None:
    if fingerprint != model.fingerprint():
        raise KvlabError(
            "The route predictor was trained for another model. Use that model, or make a "
            "predictor for this one with kvlab train-routes."
        )
