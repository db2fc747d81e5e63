"""A continued chat holds the tokens that its template gives for the whole conversation."""

import gc
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvlab
from kvlab.data.tokenizers import HuggingFaceTokenizer
from kvlab.inference.prompts import encode
from kvlab.inference.runner import Runner
from kvlab.inference.text import Output
from kvlab.inference.turns import reply_message
from kvlab.model.building import abstract_model
from kvlab.model.weights import named_arrays, with_arrays
from tests.support import random_model, small_config

pytestmark = pytest.mark.xdist_group("conversations")
SPECIAL = ["<|return|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>"]
WORDS = [*SPECIAL, "?", "system", "user", "assistant", "analysis", "final", "<think>", "</think>"]
WORDS += ["hmm", "four", "a", "b", "c"]
DROPS_THINKING = """{% for x in messages %}
{{ x.role }} {{ x.content.split('</think>')[-1] }} <|return|>
{% endfor %}assistant"""
MOVES_SYSTEM = """{% for x in messages[1:] %}
{{ x.role }} {{ messages[0].content if loop.last }} {{ x.content }} <|return|>
{% endfor %}assistant"""
CHANNELS = """{% for x in messages %}
<|start|>{{ x.role }}{{ '<|channel|>final' if x.role == 'assistant' }}
<|message|>{{ x.content }}<|end|>
{% endfor %}<|start|>assistant"""
THOUGHT = "<think> hmm </think> four <|return|>"
FINAL = "<|channel|> final <|message|> four <|return|>"


def ids(text):
    return [WORDS.index(x) for x in text.split()]


def held(cache, row=0):
    return " ".join(WORDS[x] for x in cache.record.tokens[row])


def model_that_replies(reply, template):
    """Each word of the reply follows the last, whatever else the model attends to."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {x: n for n, x in enumerate(WORDS)}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": x, "special": True, **flags} for n, x in enumerate(SPECIAL)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    tokenizer = HuggingFaceTokenizer(json.dumps(definition), 0, template)
    config = small_config(attention="gqa", num_layers=1, tie_embeddings=False)
    arrays, head = named_arrays(random_model(config)), np.zeros((37, 40), np.float32)
    for word, following in itertools.pairwise(ids(f"assistant {reply}")):
        head[following, word] = 1
    arrays |= {"embedding": 10 * np.eye(37, 40, dtype=np.float32), "unembedding": head}
    return with_arrays(abstract_model(config, tokenizer), jax.tree.map(jnp.asarray, arrays))


def test_earlier_thinking_leaves_the_cache_and_each_turn_is_read_at_most_twice(monkeypatch):
    model, read, original = model_that_replies(THOUGHT, DROPS_THINKING), [], Runner.prefill
    monkeypatch.setattr(
        Runner, "prefill", lambda *x, **y: read.append(len(x[1][0])) or original(*x, **y)
    )
    cache = kvlab.chat(model, ["a", "b", "c"], max_new_tokens=8).cache
    earlier = "user a <|return|> assistant four <|return|> user b <|return|> assistant four"
    assert held(cache) == f"{earlier} <|return|> user c <|return|> assistant {THOUGHT}"
    assert read == [4, 4, 6, 6, 6]
    options = {"max_new_tokens": 8, "logprobs": True}
    continued = kvlab.generate(model, "a", cache=cache, **options)
    whole = ids(f"{earlier} <|return|> user c <|return|> assistant four <|return|>")
    fresh = kvlab.generate(model, [whole + ids("user a <|return|> assistant")], **options)
    np.testing.assert_allclose(continued.outputs[0].logprobs, fresh.outputs[0].logprobs, atol=1e-5)


@pytest.mark.parametrize(("reply", "is_rewritten"), [(THOUGHT, True), ("four <|return|>", False)])
def test_an_earlier_cache_is_kept_only_to_read_a_turn_again_and_is_counted(reply, is_rewritten):
    model, options = model_that_replies(reply, DROPS_THINKING), {"max_new_tokens": 8}
    kvlab.chat(model, ["a", "b"], **options)  # JAX keeps some constants from compiling

    def live_bytes():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays())

    before = live_bytes()
    cache = kvlab.chat(model, ["a", "b"], **options).cache
    assert 0 <= live_bytes() - before - cache.nbytes <= 16  # a few counters
    assert (cache.nbytes > sum(x.nbytes for x in jax.tree.leaves(cache))) == is_rewritten


@pytest.mark.slow
def test_rows_are_rewound_apart_under_a_policy():
    model = model_that_replies(THOUGHT, DROPS_THINKING)
    options = {"policy": kvlab.H2O(budget=6), "return_cache": True}
    first = kvlab.generate(model, ["a", "b c"], max_new_tokens=[8, 2], **options)
    second = kvlab.generate(model, ["c", "c"], cache=first.cache, max_new_tokens=8, **options)
    ending = f"<|return|> user c <|return|> assistant {THOUGHT}"
    assert held(second.cache) == f"user a <|return|> assistant four {ending}"
    assert held(second.cache, 1) == f"user b c <|return|> assistant <think> hmm {ending}"
    assert (second.cache.next_position.tolist(), second.peak_cache_tokens) == ([15, 17], 6)


@pytest.mark.slow
def test_a_system_message_moves_where_the_template_puts_it():
    model = model_that_replies("four <|return|>", MOVES_SYSTEM)
    cache = kvlab.chat(model, ["a", "b"], system="c", max_new_tokens=8).cache
    reply = "<|return|> assistant four <|return|>"
    assert held(cache) == f"user a {reply} user c b {reply}"


def test_a_reply_in_channels_is_closed_as_the_template_closes_it():
    model = model_that_replies(FINAL, CHANNELS)
    asks = "<|start|> user <|message|> {} <|end|> <|start|> assistant".format
    expected = f"{asks('a')} <|channel|> final <|message|> four <|end|> {asks('b')} {FINAL}"
    options = {"max_new_tokens": 8, "return_cache": True}
    for prompt in ("a", ids(asks("a"))):
        cache = kvlab.generate(model, [prompt], **options).cache
        assert held(kvlab.generate(model, "b", cache=cache, **options).cache) == expected
    tokens = ids(f"<|channel|> analysis <|message|> hmm <|end|> <|start|> assistant {FINAL}")
    assert reply_message(model, Output("", tokens, "stop"))["content"] == "four"
    prefixed = encode(model, "a\nb", False, answer_prefix="b")
    assert prefixed.tolist() == ids(f"{asks('a')} <|channel|> final <|message|> b")
