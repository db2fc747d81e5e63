"""Builds a decoder from a config, with random weights or as shapes only."""

from pathlib import Path

import jax
from flax import nnx
from jaxtyping import Array

from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.configs.fields import check_seed
from kvlab.data.tokenizers import ByteTokenizer, Tokenizer
from kvlab.errors import KvlabError
from kvlab.model.decoder import Decoder
from kvlab.model.memory import bytes_of, require_memory
from kvlab.model.mesh import mesh_for
from kvlab.model.weights import name_of
from kvlab.parallel.mesh import MeshLike
from kvlab.parallel.sharding import create


def build(
    config: Config | str | Path,
    seed: int = 0,
    *,
    tokenizer: Tokenizer | None = None,
    mesh: MeshLike | None = None,
) -> Decoder:
    """Builds a model with randomly initialised float32 weights. Nothing is downloaded.

    `config` may be a preset's name or a YAML file.
    A byte-level config gets its tokenizer; any other works on token ids unless one is given.
    With a mesh, such as "fsdp=4,tensor=2" or "auto", the weights are created already sharded.
    """
    config = io.resolve(config) if isinstance(config, str | Path) else config
    if not isinstance(config, Config):
        raise KvlabError(f"Expected a config such as kvlab.preset('tiny'), not {config!r}.")
    check_seed(seed)
    is_bytes = config.data.tokenizer == "bytes" and config.vocab_size >= ByteTokenizer.vocab_size
    tokenizer = tokenizer or (ByteTokenizer() if is_bytes else None)
    made = mesh_for(config, mesh)
    weights = {"float32 weights": bytes_of(abstract_model(config, tokenizer))}
    require_memory("This model", weights, made, "Give a larger mesh, or make it smaller.")
    return create(lambda: Decoder(config, tokenizer, nnx.Rngs(seed)), made)


def abstract_model(config: Config, tokenizer: Tokenizer | None = None) -> Decoder:
    """Returns a model whose arrays are `ShapeDtypeStruct`s, so that it takes no memory."""
    return jax.eval_shape(lambda: Decoder(config, tokenizer, nnx.Rngs(0)))


def for_inference(model: Decoder) -> Decoder:
    """Rounds the matrices to the model's dtype. Vectors and routers stay float32."""

    def rounded(path: jax.tree_util.KeyPath, x: Array) -> Array:
        return x if x.ndim < 2 or ".router." in name_of(path) else x.astype(model.dtype)

    return jax.tree.map_with_path(rounded, model)
