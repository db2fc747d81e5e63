"""Configs, token caches and token folders that releases wrote.

All were made from one config and one text. The first release had no `kvlab tokenize`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kvlab
from kvlab.data.corpus import load_corpus

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST, SECOND, THIRD = FIXTURES / "format-1/data", FIXTURES / "format-2/data", FIXTURES / "format-3"
TEXT = FIRST / "text.jsonl"
CONFIG = kvlab.preset(
    "tiny",
    attention=["lrkv", "kda"],
    context=16,
    lrkv={"key_rank": [2, 4, 6, 8]},
    data={"split": "1e3"},
    train={"learning_rate": 3e-5},
)


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_stored_config_has_the_settings_that_it_was_written_with(release):
    assert kvlab.read_config(release / "config.yaml") == CONFIG


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_a_stored_cache_gives_the_same_tokens_and_is_later_evicted(release, tmp_path, monkeypatch):
    """Its entry has no hash of the text, so the text is tokenised again."""
    cache = shutil.copytree(release / "cache", tmp_path / "cache")
    (entry,) = cache.glob("tokens/*/")
    monkeypatch.setenv("KVLAB_CACHE", str(cache))
    corpus = load_corpus(TEXT, CONFIG)
    np.testing.assert_array_equal(corpus.train.tokens, np.fromfile(entry / "train.tokens", "<u2"))
    assert corpus.fingerprint == json.loads((entry / "corpus.json").read_text())["fingerprint"]
    monkeypatch.setenv("KVLAB_TOKEN_CACHE_GB", "0")
    load_corpus(TEXT, CONFIG)
    assert not entry.exists()


@pytest.mark.parametrize(("release", "tokenization"), [(SECOND, 0), (THIRD, 1)])
def test_a_stored_token_folder_opens_and_is_checked(release, tokenization, tmp_path):
    folder = shutil.copytree(release / "tokens", tmp_path / "tokens")
    corpus = load_corpus(folder, CONFIG)
    lines = [[*f"Line {n} says naïve.".encode(), 256] for n in range(20)]
    assert corpus.validation.tokens.tolist() == lines.pop(10)
    assert corpus.train.tokens.tolist() == [token for line in lines for token in line]
    assert corpus.tokenization_version == tokenization
    (folder / "validation.tokens").write_bytes(bytes(42))
    with pytest.raises(kvlab.KvlabError, match="does not match its checksum"):
        load_corpus(folder, CONFIG)
