import dataclasses
import re

import jax
import numpy as np
import pytest
from flax import nnx

import kvlab
from kvlab.attention import linear
from kvlab.inference.prompts import bucket
from kvlab.inference.step import compiled_step
from kvlab.model.building import abstract_model
from kvlab.model.weights import named_arrays, with_arrays
from tests.data.test_tokenizers import THINKING
from tests.data.tokenizer_cases import write_tokenizer
from tests.support import forward, random_model, small_config, traces

pytestmark = pytest.mark.xdist_group("generation")
PROMPTS, NEW = ["Why is the sky blue?", "é", "def main("], 12


@pytest.fixture(scope="module")
def model():
    """It writes only letters, so that a character is a token."""
    config = small_config(attention=["gdn", "lrkv"], vocab_size=257, tie_embeddings=False)
    model = random_model(config)
    arrays, ids = named_arrays(model), np.arange(257)[:, None]
    letters = arrays["unembedding"] * ((ids >= ord("a")) & (ids <= ord("z")))
    return with_arrays(model, arrays | {"unembedding": letters})


@pytest.fixture(scope="module")
def greedy(model):
    """By the full forward pass, with no cache."""
    tokens, lengths = np.zeros((3, 32), np.int32), np.array([len(p.encode()) for p in PROMPTS])
    for row, prompt in zip(tokens, PROMPTS, strict=True):
        row[: len(prompt.encode())] = list(prompt.encode())
    rows = np.arange(3)
    for end in lengths + np.arange(NEW)[:, None]:
        tokens[rows, end] = np.asarray(forward(model, tokens))[rows, end - 1].argmax(axis=-1)
    return [row[n : n + NEW].tolist() for row, n in zip(tokens, lengths, strict=True)]


def tokens_of(model, prompts=PROMPTS, **options):
    return [x.tokens for x in kvlab.generate(model, prompts, max_new_tokens=NEW, **options).outputs]


def test_a_batch_of_unequal_prompts_equals_the_full_pass(model, greedy):
    result = kvlab.generate(model, PROMPTS, max_new_tokens=NEW)
    assert [output.tokens for output in result.outputs] == greedy
    assert [output.text for output in result.outputs] == [bytes(x).decode() for x in greedy]
    assert result.peak_cache_tokens == 20 + NEW - 1
    assert result.peak_cache_bytes == model.init_cache(3, 32 + 32).nbytes


def test_chunked_prefill_changes_nothing(model, greedy):
    assert tokens_of(model, prefill_chunk=8) == greedy


def test_a_new_prompt_in_the_same_bucket_traces_nothing(model):
    tokens_of(model)
    with traces() as traced:
        kvlab.generate(model, ["a", "bc", "a longer one than before it"], max_new_tokens=5, seed=4)
    assert not traced


def test_buckets_are_few_and_waste_little():
    lengths = np.arange(1, 32769)
    sizes = np.array([bucket(int(length)) for length in lengths])
    assert (sizes >= lengths).all()
    assert (sizes[128:] < 1.25 * lengths[128:]).all()
    assert len(set(sizes)) < 40


def test_samples_depend_on_the_seed_and_not_on_the_batch(model, greedy):
    sampled = tokens_of(model, temperature=2.0)
    assert sampled == tokens_of(model, temperature=2.0, batch_size=1)
    assert greedy != sampled != tokens_of(model, temperature=2.0, seed=1)


def test_a_stop_token_ends_its_own_row(model, greedy):
    stop = greedy[0][3]
    stopping = jax.tree.map(lambda x: x, model)
    stopping.config = dataclasses.replace(model.config, sampling={"stop_tokens": [stop]})
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in greedy]
    assert tokens_of(stopping) == expected != greedy


def test_a_stop_string_cuts_the_text_and_is_never_streamed(model, greedy):
    texts, shown = [bytes(row).decode() for row in greedy], [[], [], []]
    stop = texts[0][5:8]
    result = kvlab.generate(
        model, PROMPTS, max_new_tokens=NEW, stop=stop, on_text=lambda i, x: shown[i].append(x)
    )
    expected = [text.partition(stop)[0] for text in texts]
    assert [x.text for x in result.outputs] == ["".join(pieces) for pieces in shown] == expected
    assert result.outputs[0].finish_reason == "stop"
    assert max(map(len, shown)) > 3


def test_nan_weights_give_an_error_and_not_tokens(model):
    broken = jax.tree.map(lambda x: x * np.nan, model)
    with pytest.raises(kvlab.KvlabError, match="NaN"):
        tokens_of(broken)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompt"),
        ([""], {}, "prompt is empty"),
        ([1, 2], {}, "list of prompts"),
        ([[999]], {}, "outside the vocabulary"),
        (["a"], {"top_p": 0}, "top_p"),
        (["a"], {"temperature": -1}, "temperature"),
        (["a"], {"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_arguments_are_named(model, prompts, options, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        tokens_of(model, prompts, **options)


def test_a_full_or_donated_cache_is_refused():
    model, tokens = random_model(small_config(num_layers=1)), np.ones((1, 4), np.int32)
    empty = model.init_cache(1, 4)
    _, full = kvlab.prefill(model, tokens, empty)
    with pytest.raises(kvlab.KvlabError, match="donated"):
        kvlab.prefill(model, tokens, empty)
    with pytest.raises(kvlab.KvlabError, match="room for 4 tokens"):
        kvlab.decode_step(model, tokens[:, 0], full)
    assert np.isnan(jax.jit(kvlab.decode_step)(model, tokens[:, 0], full)[0]).all()


@pytest.mark.parametrize("attention", ["gqa", "mla", "lrkv"])
def test_a_step_never_copies_the_cache(attention):
    """Its scratch holds each head's logits. Any cached part is several times larger than those."""
    wide = {
        "head_dim": 64,
        "mla": {"latent": 96, "rope_dim": 64},
        "lrkv": {"key_rank": 16, "value_rank": 16},
    }
    model = abstract_model(small_config(attention=attention, **wide))

    def scratch_bytes(capacity, batch=2):
        cache = jax.eval_shape(lambda model: model.init_cache(batch, capacity), model)
        step = compiled_step.lower(model, cache, np.ones((batch, 1), np.int32), None, False, None)
        return step.compile().memory_analysis().temp_size_in_bytes

    logits = 2 * 6 * 65536 * 4
    assert scratch_bytes(65536) <= scratch_bytes(1024) + 3 * logits
    if attention == "mla" and jax.default_backend() == "cpu":  # a long latent is read in blocks
        assert scratch_bytes(1 << 20, batch=1) <= 1.1 * scratch_bytes(65536)


def test_one_row_with_a_small_cache_does_not_copy_it_either():
    model = abstract_model(small_config(attention="gqa"))
    cache = jax.eval_shape(lambda model: model.init_cache(1, 544), model)
    step = compiled_step.lower(model, cache, np.ones((1, 1), np.int32), None, False, None)
    assert not re.search(r"f32\[1,2,16,544\]\S* copy\(", step.compile().as_text())


@pytest.mark.parametrize("rows", [1, 3, 8, 9])
def test_a_projection_of_few_rows_is_the_plain_product(rows):
    layer = linear(48, 20, small_config().layer(0, "float32"), nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(rows, 1, 48))
    expected = x @ np.asarray(layer.kernel[...], np.float64)
    np.testing.assert_allclose(layer(x.astype(np.float32)), expected, atol=1e-5)
    for width in (16, 96):
        with pytest.raises(TypeError):
            layer(np.ones((rows, 1, width), np.float32))


def test_progress_is_printed_into_a_pipe_and_changes_no_token(model, greedy, capsys):
    result = kvlab.generate(model, PROMPTS, max_new_tokens=NEW, progress=True)
    assert [output.tokens for output in result.outputs] == greedy
    assert "Generating 36/36" in capsys.readouterr().err


def test_a_loaded_models_tokenizer_options_reach_its_prompts(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "gpt2", "$", chat_template=THINKING)
    config = small_config(vocab_size=300, num_layers=1)
    kvlab.save(kvlab.build(config, tokenizer=tokenizer), tmp_path / "model")
    options = {"add_bos_token": True, "chat_template_args": {"enable_thinking": False}}
    model = kvlab.load(tmp_path / "model", **options)
    for raw, expected in ((False, "Hi<think></think>"), (True, "<s>Hi")):
        (prompt,) = kvlab.generate(model, "Hi", raw=raw, max_new_tokens=1).prompt_tokens
        assert "".join(map(tokenizer.token_text, prompt.tolist())) == expected
