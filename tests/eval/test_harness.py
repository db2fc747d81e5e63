"""Through the real lm-evaluation-harness, on tasks that need no download."""

import math

import jax
import pytest

import kvlab
from tests.support import trainable_config

pytestmark = pytest.mark.transformers
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {"text": "The capital of France is", "choices": ["Paris", "a very large banana"], "gold": 0},
    {"text": "One, two, three, ", "choices": ["four", "zwölf"], "gold": 0},
    {"text": "", "choices": ["Hello there", "Nothing"], "gold": 1},
    {"text": "It rained all day, and then some more. " * 6, "choices": ["Wet", "Dry"], "gold": 0},
]
KINDS = {
    "multiple_choice": {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "Read: {{text}}"},
    "generate_until": {
        "doc_to_text": "Q: {{text}}",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": [".", "six"], "max_gen_toks": 8, "do_sample": False},
    },
}


def evaluate(model, arguments, kinds=KINDS, **options):
    """Each kind's responses, and the scores."""
    import datasets
    import lm_eval
    import lm_eval.tasks

    import kvlab.eval.harness  # noqa: F401

    data = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(ROWS)}}
    tasks = [{"task": x, "output_type": x, "test_split": "test"} | data | KINDS[x] for x in kinds]
    options |= {"task_manager": lm_eval.tasks.TaskManager(include_defaults=False)}
    found = lm_eval.simple_evaluate(
        model, arguments, tasks, batch_size=4, device="cpu", bootstrap_iters=0, **options
    )
    responses = {
        kind: [x[0] for sample in found["samples"][kind] for x in sample["resps"]] for kind in kinds
    }
    return responses, found["results"]


def assert_same(ours, theirs):
    for kind, responses in theirs[0].items():
        if kind == "multiple_choice":
            for got, expected in zip(ours[0][kind], responses, strict=True):
                assert (got[0], got[1]) == (pytest.approx(expected[0], abs=1e-3), expected[1])
        else:
            assert ours[0][kind] == pytest.approx(responses, abs=1e-3)
        scores = {name: x for name, x in theirs[1][kind].items() if not isinstance(x, str)}
        assert {name: ours[1][kind][name] for name in scores} == pytest.approx(scores, rel=1e-3)


@pytest.mark.xdist_group("harness")
@pytest.mark.parametrize("chat", [False, True], ids=["plain", "chat"])
def test_smollm2_scores_as_through_the_hugging_face_back_end(chat):
    arguments = f"pretrained={MODEL},dtype=float32,max_length=48"  # the last row is longer
    options = {"kinds": ["multiple_choice"], "apply_chat_template": True} if chat else {}
    # In float32, torch's softmax drifts by 1e-5 a token, which a long text adds up.
    theirs = evaluate("hf", f"{arguments},softmax_dtype=float64", **options)
    assert_same(evaluate("kvlab", arguments, **options), theirs)


def test_policies_and_offloaded_experts_apply(tmp_path):
    config = trainable_config(max_positions=64, moe={"num_experts": 4, "top_k": 2, "width": 8})
    kvlab.save(kvlab.build(config), tmp_path / "model")
    plain = evaluate("kvlab", base := f"pretrained={tmp_path / 'model'}")
    assert_same(evaluate("kvlab", f"{base},expert_slots=2,policy=h2o,budget=96"), plain)
    tight, _ = evaluate("kvlab", f"{base},policy=h2o,budget=4", kinds=["loglikelihood_rolling"])
    pairs = zip(tight["loglikelihood_rolling"], plain[0]["loglikelihood_rolling"], strict=True)
    assert not any(math.isclose(x, y, abs_tol=1e-3) for x, y in pairs)


def test_an_answer_of_one_token_sees_only_what_the_policy_kept():
    from kvlab.eval.harness import KvlabLM

    model, request = kvlab.build(trainable_config()), (None, list(b"abcdefgh"), [65])
    policy = kvlab.StreamingLLM(budget=3, sinks=0)
    ((score, _),) = KvlabLM(model, policy=policy)._loglikelihood_tokens([request])
    expected = jax.nn.log_softmax(model([list(b"fgh")])[0, -1])[65]  # of one layer, with RoPE
    assert score == pytest.approx(float(expected), abs=1e-4)


def test_a_setting_that_would_be_ignored_is_refused():
    model = kvlab.build(trainable_config(max_positions=64))
    with pytest.raises(kvlab.KvlabError, match="'budget'"):
        evaluate("kvlab", {"pretrained": model, "budget": 4})
    with pytest.raises(kvlab.KvlabError, match="num_beams"):
        evaluate("kvlab", {"pretrained": model}, ["generate_until"], gen_kwargs={"num_beams": 2})
