import pytest

from kvlab.data.tokenizers import ByteTokenizer
from kvlab.data.windows import cut_windows, full_windows
from tests.data.tokenizer_cases import BOS, write_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), "gpt2", "<s> $")


def with_bos(tokenizer, *texts):
    return [[BOS, *tokenizer.encode(x, False)] for x in texts]


def test_every_window_starts_with_bos(tokenizer):
    found = cut_windows(tokenizer, [["1234", "567"], ["890"]], 4, None)
    assert [x.tolist() for x in found] == with_bos(tokenizer, "123", "456", "7", "890")


def test_a_repeated_bos_is_not_counted_as_read(tokenizer):
    found = cut_windows(tokenizer, [["123456789"]], 4, 6)
    assert [x.tolist() for x in found] == with_bos(tokenizer, "123", "45")


def test_full_windows_join_short_documents_and_drop_what_is_left_of_long_ones():
    documents = [["a"], ["b"], ["cdefghijklm"], ["nopqrstu"], ["vwxyz0123"], ["4"]]
    windows = [b"a\n\nb\n\ncd", b"efghijkl", b"nopqrstu", b"vwxyz012"]
    for max_tokens, count in ((None, 4), (23, 2)):
        found = full_windows(ByteTokenizer(), documents, 8, max_tokens)
        assert [bytes(x.tolist()) for x in found] == windows[:count]


def test_a_full_window_has_one_bos(tokenizer):
    found = full_windows(tokenizer, [["1"], ["2345678"]], 5, None)
    assert [x.tolist() for x in found] == with_bos(tokenizer, "1\n\n2", "3456")
