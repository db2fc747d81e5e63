import dataclasses
import json

import jax
import numpy as np
import pytest

import kvlab
from kvlab.data.corpus import load_corpus
from kvlab.data.dialogues import encode_record
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.data.tokenizers import ByteTokenizer
from kvlab.train.tasks.language_model import next_token_loss
from tests.support import trainable_config

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}END\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}assistant: {% endif %}"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is 2 prime?"},
    {"role": "assistant", "content": "Yes. \n"},
    {"role": "user", "content": "Yes. And 9?"},
    {"role": "assistant", "content": "No, it is 3 × 3."},
]


@pytest.fixture
def tokenizer(tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    for name, content in ByteTokenizer().hub_files().items():
        (folder / name).write_text(json.dumps(content))
    template = TURNS.replace("END", "<|endoftext|>") + OPENING
    return dataclasses.replace(load_tokenizer(folder), chat_template=template)


def answers(examples):
    (example,) = examples
    return bytes(ord("$") if x == 256 else x for x in example.tokens[example.trained]).decode()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_only_answers_and_the_ends_of_their_turns_are_trained(tokenizer):
    assert answers(encode_record({"messages": CHAT}, tokenizer)) == "Yes.$No, it is 3 × 3.$"
    last = {"prompt": CHAT[:4], "completion": CHAT[4:]}
    assert answers(encode_record(last, tokenizer)) == "No, it is 3 × 3.$"
    plain = encode_record({"prompt": "2 + 2 =", "completion": " 4"}, ByteTokenizer())
    assert (answers(plain), len(plain[0].tokens)) == (" 4$", 10)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS.replace("END", "") + OPENING, "Yes.No, it is 3 × 3.\n$"),  # no token ends a turn
        (  # its prompts differ from its history
            TURNS.replace("END", "<|endoftext|>") + OPENING.replace(": ", ": <think>"),
            "Yes.$No, it is 3 × 3.$",
        ),
    ],
)
def test_answers_are_found_in_unusual_templates(tokenizer, template, expected):
    unusual = dataclasses.replace(tokenizer, chat_template=template)
    assert answers(encode_record({"messages": CHAT}, unusual)) == expected


def test_tool_calls_are_trained_whole_and_the_date_is_fixed(tokenizer):
    calls = "{% for x in m.tool_calls %}<|endoftext|>{{ x.name }}(){% endfor %}<|endoftext|>"
    system = "{{ strftime_now('%Y-%m-%d') }} {{ tools[0].name }}\n"
    template = system + TURNS.replace("END", calls) + OPENING
    call = {"role": "assistant", "tool_calls": [{"name": "factor"}]}
    row = {"messages": [CHAT[1], call, *CHAT[3:]], "tools": [{"name": "factor"}]}
    example = encode_record(row, dataclasses.replace(tokenizer, chat_template=template))
    assert answers(example) == "$factor()$No, it is 3 × 3.$"
    assert tokenizer.decode(example[0].tokens).startswith("2026-01-01 factor\n")
    with pytest.raises(kvlab.KvlabError, match="omits part of message 2"):
        encode_record(row, tokenizer)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHAT[:2]}, "line 2: this chat has no answer"),
        ({"messages": "Hi"}, "line 2: messages must be a list"),
        ({"messages": [{"from": "gpt", "value": "Hi"}]}, "messages must be a list"),
        ({"messages": [*CHAT, {"role": "Assistant ", "content": "Hi"}]}, "Write it as 'assistant'"),
        ({"messages": [{"role": "human", "content": "Hi"}, *CHAT]}, "1 has the role 'human'"),
        ({"messages": [*CHAT, {"role": "assistant", "text": "Hi"}]}, "6 has no `content`"),
        ({"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}]}, "no answer"),
        ({"messages": [*CHAT[:2], CHAT[2] | {"weight": 0.5}]}, "3 has the weight 0.5"),
        ({"messages": [*CHAT[:2], CHAT[2] | {"train": False}]}, '"weight": 0'),
        ({"messages": [*CHAT[:2], CHAT[2] | {"function_call": {}}]}, "list of `tool_calls`"),
        ({"messages": [*CHAT[:2], CHAT[2] | {"reasoning": "Hm"}]}, "3: its thinking"),
        ({"messages": [CHAT[2] | {"reasoning": "a", "thinking": "b"}]}, "one text among"),
        ({"messages": [CHAT[2] | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "no JSON"),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, "omits `tools`"),
        ({"messages": CHAT[1:], "system": "Be brief."}, "Make it the first message"),
        ({"prompt": "Hi", "completion": " "}, "completion is blank"),
        ({"text": "Hi"}, "expected `messages`"),
    ],
)
def test_a_bad_row_is_named(tokenizer, tmp_path, row, message):
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT}, row])
    with pytest.raises(kvlab.KvlabError, match=message):
        load_corpus(data, trainable_config(context=200), tokenizer)


def test_a_chat_needs_a_template_and_room_for_its_answer(tokenizer, tmp_path):
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 3)
    with pytest.raises(kvlab.KvlabError, match="no chat template"):
        kvlab.fit(trainable_config(), data)
    with pytest.raises(kvlab.KvlabError, match=r"3 of the 3 .* to 103, or shorten them\.$"):
        load_corpus(data, trainable_config(), tokenizer)


def test_rows_hold_whole_examples_and_a_long_one_is_refused_or_left_out(tmp_path):
    pairs = [("a", "bb"), ("ccc", "d"), ("held", "out"), ("e" * 8, "f" * 20), ("gggg", "h")]
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": x, "completion": y} for x, y in pairs])
    with pytest.raises(kvlab.KvlabError, match=r"1 of the 5 chats.* to 28.*skip_long_chats=true"):
        load_corpus(data, trainable_config(context=27))
    whole = load_corpus(data, trainable_config(context=28))
    assert whole.train[1].scored.sum() == 21
    shorter = load_corpus(data, trainable_config(context=12, data={"skip_long_chats": True}))
    scored = [bytes((x.targets[x.scored] % 220).tolist()) for x in shorter.train]
    assert scored == [b"bb$d$", b"h$"]
    assert shorter.train[0].segment_ids.tolist() == [1] * 4 + [2] * 5 + [0] * 3
    assert shorter.fingerprint != whole.fingerprint


@pytest.mark.transformers
def test_a_chats_loss_is_that_of_transformers(tmp_path):
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chats = [CHAT, CHAT, CHAT[1:3]]  # the second is held out, and the others share a row
    model = kvlab.load(name, "float32")
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": x} for x in chats])
    batch = load_corpus(data, trainable_config(context=128), model.tokenizer).first_batch(1)
    sums = jax.jit(next_token_loss, static_argnums=2)(model, batch, False)[1]

    theirs = transformers.AutoTokenizer.from_pretrained(name)
    turn = "message['content'] + '<|im_end|>' + '\n'}}"
    assert turn in theirs.chat_template
    answer = "{{ message['content'] + '<|im_end|>' }}"
    marked = theirs.chat_template.replace(
        turn,
        "''}}{% if message['role'] == 'assistant' %}{% generation %}"
        + f"{answer}{{% endgeneration %}}{{% else %}}{answer}{{% endif %}}{{{{ '\n' }}}}",
    )
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total = count = 0
    for chat in chats[::2]:
        encoded = theirs.apply_chat_template(
            chat, chat_template=marked, return_assistant_tokens_mask=True, return_dict=True
        )
        ids, mask = (torch.tensor([encoded[x]]) for x in ("input_ids", "assistant_masks"))
        with torch.no_grad():
            total += float(peer(ids, labels=ids.where(mask == 1, -100)).loss * mask.sum())
        count += int(mask.sum())
    assert sums["count"] == count
    np.testing.assert_allclose(sums["loss"], total, rtol=1e-4)
