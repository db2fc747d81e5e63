"""Requests that come at any time, each with its own settings."""

from dataclasses import replace

import numpy as np
import pytest
from flax import nnx

import kvlab
from kvlab.inference.engine import Engine
from kvlab.inference.requests import Request
from kvlab.inference.sampling import Sampling
from kvlab.model.cache_spec import CacheSpec
from tests.support import compiles, random_model, random_tokens, small_config

pytestmark = pytest.mark.xdist_group("requests")
TEXT = random_tokens(6, 30, vocab_size=256)
SETTINGS = [
    {},
    {"temperature": 2.0, "seed": 2**32 - 1},
    {"temperature": 3.0, "top_k": 3, "seed": 1},
    {"temperature": 3.0, "top_k": 20, "top_p": 0.8},
    {"repetition_penalty": 50.0},
]


@pytest.fixture(scope="module")
def model():
    return random_model(small_config(attention="gqa", num_layers=1, vocab_size=257))


@pytest.mark.slow
def test_requests_that_join_a_running_batch_get_the_tokens_that_they_get_alone(model):
    def alone(request, **options):
        found = kvlab.generate(model, [request.prompt], max_new_tokens=12, **options)
        return found.outputs[0].tokens

    requests = [
        Request(x[: 30 - 5 * n], 12, Sampling(**settings), streams_text=n == 0)
        for n, (x, settings) in enumerate(zip(TEXT, SETTINGS, strict=False))
    ]
    expected = [alone(x, **settings) for x, settings in zip(requests, SETTINGS, strict=True)]
    prefix = kvlab.generate(model, [TEXT[5]], max_new_tokens=1, return_cache=True).cache
    requests.append(Request(TEXT[0][:4].tolist(), 12, prefix=prefix))
    expected.append(alone(requests[-1], cache=prefix))

    engine, found, waiting, began = Engine.of(model, batch_size=4), {}, requests[1:], []
    engine.submit(requests[0])
    for event in engine.run():
        began += [event.request] * (event.generated == 1 and not found)
        if waiting:
            engine.submit(waiting.pop(0))
        if event.result:
            found[event.request] = event.result.output.tokens
    assert [found[x] for x in requests] == expected
    assert began == requests[:4]  # they ran beside the first, and the others waited for a row


@pytest.mark.slow
def test_each_request_has_its_own_stops(model):
    plain = Request(TEXT[0], 12, Sampling(temperature=1.0, top_k=200))
    (engine := Engine.of(model)).submit(plain)
    tokens = [*engine.run()][-1].result.output.tokens
    end = next(n for n, x in enumerate(tokens) if 32 < x < 127)
    stopping = replace(plain, sampling=replace(plain.sampling, stop=chr(tokens[end])))
    engine.submit(plain, stopping)
    found = {x.request: x.result.output.tokens for x in engine.run() if x.result}
    assert found == {plain: tokens, stopping: tokens[: end + 1]}


@pytest.mark.slow
def test_an_engine_follows_changed_weights_and_refuses_another_models_prefix(model):
    engine = Engine.of(random_model(model.config, seed=1))

    def answer(engine):
        engine.submit(Request(TEXT[0], 12, return_cache=True))
        return [*engine.run()][-1].result

    with pytest.raises(kvlab.KvlabError, match="another model"):
        Engine.of(model).submit(Request(TEXT[1], prefix=answer(engine).cache))
    nnx.update(engine.model, nnx.state(model))
    assert answer(engine).output == answer(Engine.of(model)).output


def test_a_refused_request_queues_none(model):
    engine = Engine.of(model, policy=kvlab.H2O(budget=8, keep_prompt=True))
    for bad in (Request(TEXT[0]), Request(np.array([999])), Request([1], 1, Sampling(top_p=2))):
        with pytest.raises(kvlab.KvlabError):
            engine.submit(Request(TEXT[0][:2]), bad)
    assert not [*engine.run()]


def test_a_spec_counts_bytes_without_compiling_or_allocating():
    settings = {"attention": ["gqa", "gqa", "kda"], "window_size": 8, "window_layers": [0]}
    model = random_model(small_config(**settings, num_layers=3))
    with compiles() as compiled:
        spec = CacheSpec.of(model, kvlab.H2O(budget=0.25), "int8")
    slot = 2 * 2 * (16 + 2) + 4  # two heads' keys and values, each with a scale, and a position
    statistics = 2 * 3 * 4  # each head's token, position and attention mass
    assert not compiled
    assert spec.bytes_for(400) - spec.bytes_for(200) == 50 * (slot + statistics)
    cache = model.init_cache(2, 100, policy=spec.policy, cache_dtype="int8")
    assert (cache.spec, cache.nbytes) == (spec, 2 * spec.bytes_for(400))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: kvlab.generate(3, "a"),
        lambda model: kvlab.generate(model, 3),
        lambda model: kvlab.generate(model, None),
        lambda model: kvlab.generate(model, [None]),
        lambda model: kvlab.generate(model, "a", stop=3),
        lambda model: kvlab.generate(model, "a", policy="h2o"),
        lambda model: kvlab.generate(model, "a", temperature=[1]),
        lambda model: kvlab.generate(model, "a", cache="kv"),
        lambda model: kvlab.chat(model, 3),
        lambda model: kvlab.prefill(model, "a text", None),
        lambda model: kvlab.decode_step(None, [1], None),
        lambda model: kvlab.build(3),
        lambda model: kvlab.build(model.config, tokenizer=3),
        lambda model: model.init_cache(1, "8"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(model, call):
    with pytest.raises(kvlab.KvlabError):
        call(model)
