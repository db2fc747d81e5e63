"""A model's thinking is never graded, however the model marks it."""

import pytest
import tokenizers

from kvlab.data import thinking
from kvlab.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer
from kvlab.problems import Problem
from kvlab.problems.grading import is_correct

ANALYSIS = r"<|channel|>analysis<|message|>\boxed{3}? No."
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>4"


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("4", "4"),
        (" analysis gives 4", " analysis gives 4"),
        ("<think>\\boxed{3}? No.</think>\n\n4", "4"),
        (r"\boxed{3}? No.</think>4", "4"),
        (r"[THINK]\boxed{3}? No.[/THINK]4", "4"),
        (r"◁think▷\boxed{3}? No.◁/think▷4", "4"),
        (ANALYSIS + FINAL, "4"),
        (ANALYSIS + FINAL + "<|return|>", "4"),
        (ANALYSIS + FINAL + "<|end|><|start|>assistant" + ANALYSIS, "4"),
        (ANALYSIS + FINAL.replace("final", "final <|constrain|>json"), "4"),
        (r"analysis\boxed{3}? No.assistantfinal4", "4"),
        ("4<|end|><|start|>assistant" + ANALYSIS, "4"),  # the prompt opened the final channel
        (ANALYSIS, ""),
        (ANALYSIS + "</think>4", ""),
        (ANALYSIS + FINAL.replace("final", "commentary"), ""),
        ("<|start|>assistant" + ANALYSIS, ""),
        (r"analysisTry \boxed{3}", ""),
        (r"<think>\boxed{3}", ""),
        (r"<think>a</think>4<think>\boxed{3}", ""),
    ],
)
def test_only_the_final_answer_is_graded(completion, answer):
    assert thinking.final_answer(completion) == answer
    assert is_correct(Problem("?", "4"), completion) == bool(answer)
    assert not is_correct(Problem("?", "3"), completion)


@pytest.mark.parametrize(
    ("ending", "is_open"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<think>\n\n</think>\n\n", False),
        ("Is <think> a tag?<|end|>", False),
        ("<|channel|>analysis<|message|>", True),
        ("<|channel|>final<|message|>It is", False),
    ],
)
def test_a_prompt_may_open_the_thinking(ending, is_open):
    tokenizer = ByteTokenizer()
    opened = thinking.opens_thinking(tokenizer, tokenizer.encode(ending).tolist())
    assert thinking.final_answer("4", opened) == ("" if is_open else "4")


def test_channel_marks_survive_decoding_although_they_are_special():
    vocabulary = {chr(n): n for n in range(128)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<pad>"])
    tokenizer = HuggingFaceTokenizer(backend.to_str(), None, "{{ '<|channel|>' }}")
    tokens = tokenizer.encode(f"{ANALYSIS}{FINAL}<pad>").tolist()
    assert "<|" not in tokenizer.decode(tokens)
    assert thinking.decode_with_marks(tokenizer, tokens) == ANALYSIS + FINAL
    assert thinking.end_of_thinking(tokenizer) == "<|channel|>final<|message|>"
    assert thinking.end_of_thinking(ByteTokenizer()) == "</think>"
