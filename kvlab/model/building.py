"""Builds a decoder from a config, with random weights or as shapes only."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from kvlab.attention.base import VARIANTS
from kvlab.configs import io
from kvlab.configs.config import Config
from kvlab.configs.fields import check_seed
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.data.tokenizers import ByteTokenizer, Tokenizer
from kvlab.errors import KvlabError
from kvlab.io.files import cache_folder
from kvlab.model.block import Block
from kvlab.model.decoder import Decoder, resolve_dtype
from kvlab.model.memory import bytes_of, require_memory
from kvlab.model.mesh import mesh_for
from kvlab.model.stacking import kind_of
from kvlab.model.weights import named_arrays, named_weights, with_arrays, with_weights
from kvlab.parallel.mesh import MeshLike
from kvlab.parallel.sharding import name_of, weight_shardings


def build(
    config: Config | str | Path,
    seed: int = 0,
    *,
    tokenizer: Tokenizer | str | Path | None = None,
    mesh: MeshLike | None = None,
) -> Decoder:
    """Builds a model with randomly initialised float32 weights. Nothing is downloaded.

    Args:
        config: A config, a preset's name or a YAML file.
        seed: Determines the weights.
        tokenizer: A hub name, a folder or a tokenizer.json. Without one, a byte-level config gets
            its own, and any other works on token ids.
        mesh: Such as "fsdp=4,tensor=2" or "auto". The weights are created already sharded.
    """
    config = io.resolve(config) if isinstance(config, str | Path) else config
    if not isinstance(config, Config):
        raise KvlabError(f"Expected a config such as kvlab.preset('tiny'), not {config!r}.")
    check_seed(seed)
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(tokenizer)
    elif tokenizer is not None and not hasattr(tokenizer, "eos_id"):
        raise KvlabError(f"Expected a model's tokenizer, or its name, not {tokenizer!r:.60}.")
    enable_compilation_cache()
    is_bytes = config.data.tokenizer == "bytes" and config.vocab_size >= ByteTokenizer.vocab_size
    tokenizer = tokenizer or (ByteTokenizer() if is_bytes else None)
    made, shapes = mesh_for(config, mesh), abstract_model(config, tokenizer)
    weights = {"float32 weights": bytes_of(shapes)}
    require_memory("This model", weights, made, "Give a larger mesh, or make it smaller.")
    return initialised(shapes, seed, made)


def initialised(shapes: Decoder, seed: int, mesh: Mesh | None) -> Decoder:
    """Returns an abstract model with random weights, of which each device makes only its shard.

    On a mesh, equal layers share one compiled program. They draw the random keys that they would
    in `Decoder`, so the weights do not depend on the mesh.
    """
    config = shapes.config
    if mesh is None:
        return Decoder(config, shapes.tokenizer, nnx.Rngs(seed))

    def outside_blocks(arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in arrays.items() if not name.startswith("blocks.")}

    def new_tables() -> dict[str, Array]:  # the blocks are unused, so they are not compiled
        return outside_blocks(named_arrays(_traced_model(config, seed)))

    def new_block(index: int, keys_drawn: Array) -> tuple[dict[str, Array], Array]:
        rngs = nnx.Rngs(seed)
        rngs.default.count[...] = keys_drawn
        return named_arrays(Block(config, index, shapes.dtype, rngs)), rngs.default.count[...]

    placed = weight_shardings(outside_blocks(named_arrays(shapes)), mesh)
    arrays = jax.jit(new_tables, out_shardings=placed)()
    kinds, programs = [kind_of(block) for block in shapes.blocks], {}
    keys_drawn, replicated = 1, NamedSharding(mesh, PartitionSpec())  # the embedding drew one
    for index, block in enumerate(shapes.blocks):
        if (first := kinds.index(kinds[index])) == index:
            placed = weight_shardings(named_arrays(block), mesh), replicated
            programs[first] = jax.jit(new_block, static_argnums=0, out_shardings=placed)
        new, count = programs[first](first, np.uint32(keys_drawn))
        arrays |= {f"blocks.{index}.{name}": x for name, x in new.items()}
        keys_drawn = int(count)
    return with_arrays(shapes, arrays)


def enable_compilation_cache() -> None:
    """Keeps up to 2 GiB of compiled programs on disk, unless the user has chosen a folder.

    JAX ignores the folder if the user has turned `jax_enable_compilation_cache` off.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        if jax.config.values["jax_compilation_cache_max_size"] == -1:  # JAX's default: no limit
            jax.config.update("jax_compilation_cache_max_size", 2 << 30)
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has one


def abstract_model(config: Config, tokenizer: Tokenizer | None = None) -> Decoder:
    """Returns a model whose arrays are `ShapeDtypeStruct`s, so that it takes no memory."""
    model = jax.eval_shape(lambda: _traced_model(config, 0))
    model.tokenizer = tokenizer
    return model


def with_config(model: Decoder, config: Config, tokenizer: Tokenizer | None) -> Decoder:
    """Returns a model of the same architecture and other settings, which shares these weights."""
    result = with_weights(abstract_model(config, tokenizer), named_weights(model))
    result.rounding, result.base = model.rounding, model.base
    return result


def _traced_model(config: Config, seed: int) -> Decoder:
    """Builds a model under `jit`, which traces a config's layers only once."""
    variants = tuple(VARIANTS.get(name) for name in config.layer_variants)
    return _new_model(config, (variants, resolve_dtype(config.dtype)), jax.random.key(seed))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _new_model(config: Config, meanings: Any, key: Array) -> Decoder:
    """`meanings` holds what the config's names now stand for, so that a change traces again."""
    return Decoder(config, None, nnx.Rngs(key))


def for_inference(model: Decoder) -> Decoder:
    """Rounds the matrices to the model's dtype. Vectors and routers stay float32."""

    def rounded(path: jax.tree_util.KeyPath, x: Array) -> Array:
        return x if x.ndim < 2 or ".router." in name_of(path) else x.astype(model.dtype)

    return jax.tree.map_with_path(rounded, model)
