import dataclasses
import json
import random

import numpy as np
import pytest

import kvlab
from kvlab.data import chat, encoding, hub
from kvlab.data.tokenizer_files import load_tokenizer
from kvlab.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer, tokenizer_from_dict
from kvlab.data.windows import cut_windows
from tests.data.tokenizer_cases import BOS, EOS, KINDS, write_tokenizer

THINKING = "{{ messages[0].content }}{% if enable_thinking is false %}<think></think>{% endif %}"
WORDS = ["the", " the", " ok", "aaa", "000", " ", "  ", "\n", ".\n\n", "雨が", "é", "</s>", "<s>"]
LONG_TEXTS = {
    "mixed": "".join(random.Random(0).choices(WORDS, k=20_000)),
    "no spaces": "".join(random.Random(0).choices("atheok0", k=40_000)),
    "one letter": "x" + "a" * 40_002,
    "digits": "0" * 40_001,
    "spaces": "ok" + " " * 30_001 + "ok",
}


@pytest.mark.parametrize("adds", ["<s> $", "<s> $ </s>"])
@pytest.mark.parametrize("text", ["ok</s>", "<s>ok</s>", "<s>ok</s>\n"])
def test_a_text_that_has_its_special_tokens_gets_no_more(tmp_path, adds, text):
    tokenizer = write_tokenizer(tmp_path, "gpt2", adds)
    expected = tokenizer.backend.encode("<s>" + text.removeprefix("<s>"), add_special_tokens=False)
    assert tokenizer.encode(text).tolist() == expected.ids
    assert tokenizer.encode_many([text])[0].tolist() == expected.ids


@pytest.mark.parametrize("adds", ["$", "<s> $", "<s> $ </s>", "$ </s>"])
@pytest.mark.parametrize("text", ["", "ok", "a<s>b</s>c"])
def test_any_other_text_is_tokenised_as_the_library_does(tmp_path, adds, text):
    tokenizer = write_tokenizer(tmp_path, adds=adds)
    assert tokenizer.encode(text).tolist() == tokenizer.backend.encode(text).ids


@pytest.mark.parametrize("role", ["bos_token", "eos_token", "pad_token"])
def test_a_null_token_is_not_taken_from_the_models_config(tmp_path, role):
    (tmp_path / "config.json").write_text(json.dumps({f"{role}_id": EOS}))
    tokenizer = write_tokenizer(tmp_path, adds="$", tokenizer_class="GPT2Tokenizer", **{role: None})
    assert role not in dict(tokenizer.special_tokens)
    assert role not in tokenizer.hub_files()["tokenizer_config.json"]
    assert tokenizer.eos_id == EOS


@pytest.mark.parametrize(
    ("name", "has_bos"),
    [("GPT2Tokenizer", True), ("Qwen2Tokenizer", False), ("PreTrainedTokenizerFast", False)],
)
def test_an_unnamed_bos_is_filled_in_only_for_a_class_that_has_one(tmp_path, name, has_bos):
    write_tokenizer(tmp_path, adds="$")
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": BOS}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    assert ("bos_token" in dict(load_tokenizer(tmp_path).special_tokens)) == has_bos


@pytest.mark.parametrize(("template", "same"), [(THINKING, True), ("{{ bos_token }}", False)])
def test_results_stored_with_an_invented_bos_still_match_if_their_prompts_do(
    tmp_path, template, same
):
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": BOS}))
    invented = write_tokenizer(tmp_path, chat_template=template).to_dict()
    now = write_tokenizer(tmp_path, chat_template=template, bos_token=None).identity()
    assert (json.dumps(now) == json.dumps(invented)) == same


@pytest.mark.parametrize(("adds", "stated"), [("$", True), ("<s> $", False), ("$ </s>", True)])
def test_a_llama_tokenizers_add_bos_token_overrules_its_definition(tmp_path, adds, stated):
    generic = write_tokenizer(tmp_path, adds=adds, add_bos_token=stated)
    tokenizer = write_tokenizer(
        tmp_path, adds=adds, add_bos_token=stated, tokenizer_class="LlamaTokenizerFast"
    )
    rest = tokenizer.encode("ok", False).tolist() + [EOS] * ("</s>" in adds)
    assert generic.encode("ok").tolist() == [BOS] * (not stated) + rest
    assert tokenizer.identity() == generic.identity()  # so stored answers to chats still open
    assert tokenizer.with_options(not stated) == generic
    for choice, has_bos in ((None, stated), (True, True), (False, False)):
        chosen = tokenizer.with_options(add_bos_token=choice)
        exported = HuggingFaceTokenizer(json.dumps(chosen.hub_files()["tokenizer.json"]), EOS)
        for copy in (chosen, tokenizer_from_dict(chosen.to_dict()), exported):
            assert copy.encode("ok").tolist() == [BOS] * has_bos + rest


def test_an_option_that_can_have_no_effect_is_reported(tmp_path, caplog):
    plain = write_tokenizer(
        tmp_path, adds="$", bos_token=None, chat_template="{{ messages[0].content }}"
    )
    for tokenizer in (plain, ByteTokenizer()):
        caplog.clear()
        changed = tokenizer.with_options(True, {"enable_thinkng": False})
        assert changed.encode("ok").tolist() == tokenizer.encode("ok").tolist()
        assert "has no BOS" in caplog.text
        assert "enable_thinkng has no effect" in caplog.text


def test_template_arguments_are_applied_and_stored(tmp_path, caplog):
    plain = write_tokenizer(tmp_path, chat_template=THINKING)
    changed = plain.with_options(chat_template_args={"enable_thinking": False})
    stored, turn = tokenizer_from_dict(changed.to_dict()), [{"role": "user", "content": "Hi"}]
    assert chat.render(THINKING, turn, plain.template_variables) == "Hi"
    assert chat.render(THINKING, turn, stored.template_variables) == "Hi<think></think>"
    assert changed.identity() != plain.identity()
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"add_bos_token": "false"}, "True or False"),
        ({"chat_template_args": "enable_thinking=false"}, "must map names"),
        ({"chat_template_args": {"a": object()}}, "JSON values"),
        ({"chat_template_args": {"messages": []}}, "'messages' itself"),
    ],
)
def test_a_malformed_option_is_refused(tmp_path, options, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        write_tokenizer(tmp_path).with_options(**options)


@pytest.mark.parametrize(
    "settings",
    [
        *({"bos_token": 1}, {"eos_token": {"text": "a"}}, {"added_tokens_decoder": {"x": {}}}),
        *({"chat_template": 3}, {"chat_template": [3]}, {"added_tokens_decoder": [1]}),
    ],
)
def test_a_malformed_tokenizer_config_is_named(tmp_path, settings):
    with pytest.raises(kvlab.KvlabError, match=r"tokenizer_config\.json"):
        write_tokenizer(tmp_path, **settings)


def test_a_revision_goes_only_with_a_hub_name(tmp_path):
    assert hub.at_revision("a/b", "v1") == hub.at_revision("a/b@v1", "v1") == "a/b@v1"
    for source, revision in ((tmp_path, "v1"), ("a/b@v2", "v1"), ("a/b", "")):
        with pytest.raises(kvlab.KvlabError, match="revision"):
            hub.at_revision(source, revision)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LONG_TEXTS)
def test_windows_hold_the_tokens_of_the_whole_text(tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr(encoding, "_BLOCK_CHARACTERS", 2003)
    tokenizer, text = write_tokenizer(tmp_path, kind, "<s> $ </s>"), f"{LONG_TEXTS[name]}."
    whole = tokenizer.backend.encode(text).ids
    for budget in (None, 2000, 2001, len(whole)):
        documents = [[text[:777], text[777:]]]
        windows = list(cut_windows(tokenizer, documents, 100, budget, repeat_bos=False))
        assert np.concatenate(windows).tolist() == whole[:budget]
        assert {len(window) for window in windows[:-1]} == {100}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["mixed", "no spaces", "one letter", "digits"])
def test_a_budget_bounds_the_text_that_is_tokenised(tmp_path, kind, name):
    lengths = []

    class Counting(HuggingFaceTokenizer):
        def encode(self, text, add_special_tokens=True):
            lengths.append(len(text))
            return super().encode(text, add_special_tokens)

    tokenizer = Counting(**dataclasses.asdict(write_tokenizer(tmp_path, kind)))
    windows = cut_windows(tokenizer, [[LONG_TEXTS[name] * 250]], 512, 2000, repeat_bos=False)
    assert sum(map(len, windows)) == 2000
    assert max(lengths) < 200_000


@pytest.mark.transformers
@pytest.mark.parametrize("add_bos_token", [None, True, False])
@pytest.mark.parametrize("adds", ["$", "<s> $"])
@pytest.mark.parametrize("settings", [{"add_bos_token": True}, {"bos_token": None}])
def test_special_tokens_are_those_of_transformers(tmp_path, settings, adds, add_bos_token):
    import transformers

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "bos_token_id": BOS}))
    ours = write_tokenizer(tmp_path, "gpt2", adds, **settings).with_options(add_bos_token)
    given = {} if add_bos_token is None else {"add_bos_token": add_bos_token}
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, **given)
    assert dict(ours.special_tokens) == theirs.special_tokens_map
    if add_bos_token and adds != "$" and not theirs.bos_token:  # it would drop the BOS asked for
        assert ours.encode("ok")[0] == BOS
    else:
        assert ours.encode("ok").tolist() == theirs.encode("ok")
