import json
import os

import pytest

import kvlab
from kvlab.configs.sections import DataConfig
from kvlab.data import token_cache, token_files
from kvlab.data.sources import find_source
from kvlab.data.tokenizers import ByteTokenizer


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def opened(path, text=None):
    if text:
        path.write_text(text)
    return token_cache.cached_tokens(find_source(path, DataConfig()), ByteTokenizer(), DataConfig())


def letters(cache):
    """Returns the first letter of each cached text, and checks that nothing else is there."""
    found = [chr(path.read_bytes()[0]) for path in cache.glob("*/train.tokens")]
    assert {x.with_suffix("") for x in cache.iterdir()} == {*cache.glob("*/")}
    assert len([*cache.glob("*/")]) == len(found)
    return "".join(sorted(found))


def test_text_is_tokenised_again_only_when_its_bytes_change(tmp_path, cache, monkeypatch):
    opened(path := tmp_path / "a.txt", "a" * 100)
    before = path.stat()
    path.write_text("b" * 100)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(path).train.tokens[0] == ord("b")
    assert letters(cache) == "b"
    monkeypatch.setattr(token_cache, "_tokenise", None)
    assert opened(path, "b" * 100).train.tokens[0] == ord("b")


@pytest.mark.parametrize("damage", [b"", b"x" * 192])
def test_damaged_tokens_are_made_again(tmp_path, cache, damage):
    assert len(opened(path := tmp_path / "a.txt", "a" * 100).train.tokens) == 96
    next(cache.glob("*/train.tokens")).write_bytes(damage)
    assert opened(path).train.tokens.tolist() == [ord("a")] * 96


def test_text_that_changes_while_it_is_read_is_not_cached(tmp_path, cache, monkeypatch):
    write, path = token_files.write_token_files, tmp_path / "a.txt"
    monkeypatch.setattr(
        token_files, "write_token_files", lambda *x: path.write_text("b") and write(*x)
    )
    with pytest.raises(kvlab.KvlabError, match="changed while it was read"):
        opened(path, "a" * 100)
    assert not list(cache.glob("*/"))


def test_only_the_owner_can_read_it_even_where_a_release_made_it(tmp_path, cache, monkeypatch):
    (released := cache / ("0" * 24)).mkdir(parents=True)
    (released / "corpus.json").write_text(json.dumps({"format_version": 2, "fingerprint": ""}))
    cache.chmod(0o755)
    opened(tmp_path / "a.txt", "a" * 100)
    assert {x.stat().st_mode & 0o077 for x in (cache, *cache.rglob("*"))} == {0}
    assert released.exists()
    monkeypatch.setenv("KVLAB_TOKEN_CACHE_GB", "0")
    opened(tmp_path / "a.txt")
    assert letters(cache) == "a"


def test_the_least_recently_used_go_first_and_none_that_is_in_use(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("KVLAB_TOKEN_CACHE_GB", "0.000065")  # three texts, at 2 bytes a token
    in_use = opened(tmp_path / "a.txt", "a" * 10_000)
    for letter in "bcdbe":
        for entry in cache.glob("*/"):  # a file system's clock may be coarse
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        opened(tmp_path / f"{letter}.txt", letter * 10_000)
    assert letters(cache) == "abde"
    del in_use
    (tmp_path / "b.txt").unlink()
    (cache / ("0" * 24)).mkdir()  # as a killed run leaves it
    monkeypatch.setenv("KVLAB_TOKEN_CACHE_GB", "0.000045")
    opened(tmp_path / "e.txt")
    assert letters(cache) == "de"


def test_files_that_are_not_its_own_are_never_deleted(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("KVLAB_TOKEN_CACHE_GB", "0")
    (mine := cache / "mine" / "a.txt").parent.mkdir(parents=True)
    opened(mine, "a" * 100)
    assert mine.exists()
