"""Small models that are quick to make, and whose errors are large enough to see."""

import contextlib
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.configs import io
from kvlab.data.tokenizers import ByteTokenizer
from kvlab.model.building import abstract_model
from kvlab.model.weights import named_arrays, with_arrays

# Every width is different, so that a swapped axis cannot pass.
SMALL = {
    "vocab_size": 37,
    "context": 32,
    "num_layers": 2,
    "width": 40,
    "num_heads": 6,
    "head_dim": 16,
    "mlp_width": 28,
    "dtype": "float32",
    "gqa.num_kv_heads": 2,
    "mla.latent": 20,
    "mla.rope_dim": 8,
    "mla.value_dim": 12,
    "lrkv.key_rank": 4,
    "lrkv.value_rank": 5,
    "delta.num_key_heads": 2,
    "delta.num_value_heads": 4,
    "delta.key_dim": 10,
    "delta.value_dim": 14,
}
# For tests of the trainer. They share it, so that its step compiles once.
TRAINABLE = {
    "num_layers": 1,
    "width": 32,
    "num_heads": 2,
    "head_dim": 8,
    "mlp_width": 32,
    "context": 16,
    "train.steps": 6,
    "train.batch_size": 4,
    "train.learning_rate": 0.01,
    "train.warmup_steps": 2,
    "train.log_every": 1,
    "train.val_every": 3,
    "train.val_tokens": 256,
    "train.checkpoint_every": 3,
}
TEXT = "".join(f"Line {n} says that {n} and {n} make {2 * n}.\n" for n in range(200))


def small_config(**changes):
    return io.from_dict(SMALL | io.flatten(changes))


def trainable_config(**changes):
    return io.from_dict(TRAINABLE | io.flatten(changes))


def random_model(config, seed=0):
    """Attention is sharp, residuals are as large as shared parts, and no gain is 1."""
    model = abstract_model(config, ByteTokenizer() if config.vocab_size >= 257 else None)
    rng = np.random.default_rng(seed)

    def draw(name, shape):
        if name.endswith("gain"):
            return rng.uniform(0.5, 1.5, shape)
        if name.endswith("kernel"):
            return rng.normal(size=shape) * 1.3 * shape[-2] ** -0.5
        return rng.normal(size=shape) * 0.5

    arrays = {n: np.float32(draw(n, x.shape)) for n, x in named_arrays(model).items()}
    return with_arrays(model, jax.tree.map(jnp.asarray, arrays))


def random_tokens(*shape, vocab_size=37, seed=1):
    return np.random.default_rng(seed).integers(vocab_size, size=shape, dtype=np.int32)


@jax.jit
def forward(model, tokens, segment_ids=None, positions=None):
    return model(tokens, segment_ids, positions)


def assert_same_arrays(actual, expected):
    actual, expected = named_arrays(actual), named_arrays(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def write_word_tokenizer(folder, words, **settings):
    """The first word ends a text. The stored truncation is a trap."""
    definition = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(words)},
            "unk_token": words[0],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": words[0], **settings}))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def _functions_that_reach(stage):
    names = []

    def listen(event, duration, **details):
        if event.endswith(stage):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


traces = functools.partial(_functions_that_reach, "jaxpr_trace_duration")
compiles = functools.partial(_functions_that_reach, "backend_compile_duration")
