"""kvlab's main job, on kernels that check themselves as they do on an accelerator."""

import functools

import pytest

import kvlab
from kvlab.kernels_pallas import interpret, verdicts
from kvlab.retention.policies.scorer import save_scorer
from tests.kernels_pallas.support import need_triton
from tests.retention.test_learned import random_scorer
from tests.support import TEXT, random_model, small_config


@pytest.mark.slow
@pytest.mark.xdist_group("checked kernels")
@pytest.mark.parametrize(("target", "attention"), [("tpu", "splash"), ("gpu", "triton")])
def test_a_question_on_a_document_under_learned_and_int8_gets_xlas_tokens(
    target, attention, tmp_path, monkeypatch, caplog
):
    need_triton()
    monkeypatch.setenv("KVLAB_CACHE", str(tmp_path / "cache"))
    model = random_model(small_config(attention="gqa", vocab_size=257, num_layers=1))
    save_scorer(random_scorer(model, [[1, 3]]), tmp_path)
    options = {"policy": kvlab.Learned(budget=24, predictor=tmp_path), "cache_dtype": "int8"}
    options |= {"document": TEXT[:60], "max_new_tokens": 4, "temperature": 0}
    answer = functools.partial(kvlab.generate, model, ["What?"], **options)
    with interpret(target, check=True):
        found = answer().outputs[0].tokens
    assert list(found) == list(answer().outputs[0].tokens)
    served = {x.operation: x.backend for x in verdicts.stored() if x.failure is None}
    assert (served["causal_attention"], "decode_attention" in served) == (attention, True)
    assert not caplog.records
