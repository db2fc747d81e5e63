import random

import pytest

from kvlab.data.tokenizers import ByteTokenizer
from kvlab.inference.text import Transcript
from tests.data.test_tokenizers import WORDS
from tests.data.tokenizer_cases import KINDS, write_tokenizer


def stream(tokenizer, prompt, tokens, stop=()):
    """Returns the output, once the streamed pieces and one whole update are seen to agree."""
    row, at_once, shown = (
        Transcript(tokenizer, prompt, stop),
        Transcript(tokenizer, prompt, stop),
        "",
    )
    for count in range(1, len(tokens) + 1):
        row.extend(tokens[count - 1 : count], False)
        shown += row.unshown(final=count == len(tokens))
    at_once.extend(tokens, False)
    assert (shown, at_once.output) == (row.output.text, row.output)
    return row.output


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prompt", ["Q雨が", "Q😀😀", "Q\n", "Q ", "Q\ufffd", "Q" + "</s>" * 5])
@pytest.mark.parametrize("answer", [" ok", " 雨 ok", "が😀" * 9 + " ok", "\n ok"])
def test_the_text_follows_its_prompt(tmp_path, kind, prompt, answer):
    tokenizer = write_tokenizer(tmp_path, kind)
    before = tokenizer.encode(prompt).tolist()
    new = tokenizer.encode("|" + answer, False).tolist()[len(tokenizer.encode("|", False)) :]
    assert stream(tokenizer, before, new).text == answer


@pytest.mark.parametrize("kind", KINDS)
def test_random_texts_and_stop_strings(tmp_path, kind):
    tokenizer, rng = write_tokenizer(tmp_path, kind), random.Random(0)
    prompt = tokenizer.encode("Q").tolist()
    for _ in range(100):
        tokens = tokenizer.encode("".join(rng.choices(WORDS, k=30)), False).tolist()
        text = tokenizer.decode(prompt + tokens)[1:]
        assert stream(tokenizer, prompt, tokens).text == text
        stop = text[(start := rng.randrange(len(text))) : start + 3]
        output = stream(tokenizer, prompt, tokens, [stop])
        assert (output.text, output.finish_reason) == (text.partition(stop)[0], "stop")
        assert stop in tokenizer.decode(prompt + output.tokens)


@pytest.mark.parametrize("kind", [*KINDS, "bytes"])
def test_random_tokens_with_invalid_bytes_decode_as_a_whole(tmp_path, kind):
    tokenizer = ByteTokenizer() if kind == "bytes" else write_tokenizer(tmp_path, kind)
    prompt, rng = tokenizer.encode("Q").tolist(), random.Random(0)
    for _ in range(100):
        tokens = rng.choices(range(tokenizer.vocab_size), k=15)
        assert stream(tokenizer, prompt, tokens).text == tokenizer.decode(prompt + tokens)[1:]


@pytest.mark.parametrize("kind", ["llama2", "gpt2"])
@pytest.mark.parametrize("text", ["the ok", "雨が", "</s>", "invalid"])
def test_a_step_decodes_only_a_few_tokens(tmp_path, monkeypatch, kind, text):
    tokenizer, lengths = write_tokenizer(tmp_path, kind), []
    tokens = tokenizer.encode(text * 700, False).tolist()
    tokens = tokenizer.encode("é", False).tolist()[-1:] * 700 if text == "invalid" else tokens
    prompt = tokenizer.encode("Q").tolist()
    expected, decode = tokenizer.decode(prompt + tokens)[1:], type(tokenizer).decode
    counting = lambda self, x: lengths.append(len(x)) or decode(self, x)  # noqa: E731
    monkeypatch.setattr(type(tokenizer), "decode", counting)
    assert stream(tokenizer, prompt, tokens, ["never"]).text == expected
    assert max(lengths) <= 32
