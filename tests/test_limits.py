"""Input past a limit of docs/files.md is refused, in memory that does not grow with it."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

import kvlab
from kvlab.cli.inputs import read_prompts
from kvlab.configs import io, limits
from kvlab.configs.sections import DataConfig
from kvlab.data.sources import find_source
from kvlab.io import files, text_files


def bomb(first, use):
    levels = (f"a{n + 1}: &a{n + 1} {use(', '.join([f'*a{n}'] * 9))}\n" for n in range(12))
    return f"a0: &a0 {first}\n" + "".join(levels)


CONFIGS = {
    "aliases": (bomb("[1]", "[{}]".format), "10,000 keys and values"),
    "merges": (bomb("{b: 1}", "{{<<: [{}]}}".format), "10,000 keys and values"),
    "own-alias": ("train: &a {steps: *a}", "holds itself"),
    "own-merge": ("train: &a {<<: *a}", "holds itself"),
    "own-list": ("attention: &a [*a]", "holds itself"),
    "size": ("".join(f"key{n}: 1\n" for n in range(60_000)), "262,144 characters"),
    "keys": ("".join(f"k{n}: 1\n" for n in range(6_000)), "10,000 keys and values"),
    "flow-depth": ("attention: " + "[" * 5000 + "]" * 5000, "100 levels"),
    "block-depth": ("attention:\n" + "- " * 5000 + "a", "100 levels"),
    "digits": ("width: " + "9" * 5000, "100 digits"),
    "hex-digits": ("width: 0x" + "9" * 5000, "100 digits"),
    "quoted-digits": (f"width: '{'9' * 5000}'", "width"),
    "layers": ("num_layers: 10000000", "num_layers is 10000000, and the limit is 1,024"),
    "heads": ("attention: gqa\nnum_heads: 1000000007", "limit is 4,096"),
    "in-a-section": ("moe: {width: 1e9}", "moe.width is 1000000000"),
    "in-a-list": ("lrkv.key_rank: [1, 1, 1, 99999999]", "limit is 65,536"),
    "optional": ("delta.num_key_heads: 99999", "limit is 4,096"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit(tmp_path, name):
    text, message = CONFIGS[name]
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(kvlab.KvlabError, match=rf"a\.yaml.*{message}") as refusal:
        kvlab.read_config(tmp_path / "a.yaml")
    assert len(str(refusal.value)) < 400


def test_the_deepest_model_may_list_every_layer(tmp_path):
    ranks = {"key_rank": [1] * 1024, "value_rank": [2] * 1024}
    lists = {"attention": ["lrkv"] * 1024, "layer_mlp_widths": [8] * 1024, "lrkv": ranks}
    config = kvlab.preset("tiny", num_layers=1024, moe={"dense_layers": range(1024)}, **lists)
    kvlab.write_config(config, tmp_path / "a.yaml")
    assert kvlab.read_config(tmp_path / "a.yaml") == config


def test_settings_from_python_past_a_limit():
    circle = {}
    circle["train"] = circle
    with pytest.raises(kvlab.KvlabError, match="100 levels"):
        io.from_dict(circle)
    with pytest.raises(kvlab.KvlabError, match="width is too large to print"):
        kvlab.preset("tiny", width=10**5000)


@pytest.mark.parametrize("name", ["budget", "sinks", "window", "interval", "pool"])
def test_a_policy_past_a_limit(name):
    with pytest.raises(kvlab.KvlabError, match=f"{name} is 2147483648, and the limit is"):
        kvlab.SnapKV(**{"budget": 64, name: 2**31})


def test_the_manual_lists_every_limit_on_a_count():
    rows = (Path(__file__).parents[1] / "docs/files.md").read_text().splitlines()
    for name, limit in limits.LIMITS.items():
        assert any(f"`{name}`" in row and f"| {limit:,} |" in row for row in rows), name


def documents(path):
    return ["".join(x) for x in find_source(path, DataConfig()).documents()]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 5000 + "]" * 5000, "100 levels"),
        ("[" * 100 + "]" * 100, "100 levels"),
        ("9" * 5000, "4,300 digits"),
    ],
    ids=range(3),
)
@pytest.mark.parametrize("read", [documents, files.read_json])
def test_json_past_a_limit(tmp_path, read, value, message):
    (tmp_path / "a.json").write_text(f'{{"text": "a", "other": {value}}}')
    with pytest.raises(kvlab.KvlabError, match=rf"a\.json, line 1: .*{message}"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "start", "filler", "read"),
    [
        ("a.jsonl.gz", '{"text": "', "a", documents),
        ("a.jsonl.gz", '{"text": [', "[], ", documents),
        ("a.json.gz", '[{"text": "', "a", documents),
        ("a.csv.gz", "text\n", "a", documents),
        ("a.csv.gz", 'text,id\n"', "a" * 1023 + "\n", documents),
        ("a.csv.gz", 'text,id\n"', "a\n", documents),
        ("a.txt.gz", "", " ", documents),
        ("a.txt.gz", "", "a", lambda path: read_prompts(prompts=path)),
        ("a.yaml", "width: ", "1", kvlab.read_config),
        ("config.json", '{"a": "', "a", files.read_json),
    ],
    ids=range(10),
)
def test_two_gigabytes_of_gzip_are_refused_unread(tmp_path, name, start, filler, read):
    megabyte = gzip.compress(filler.encode() * (2**20 // len(filler)))
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + megabyte * 2048)
    tracemalloc.start()
    try:
        with pytest.raises(kvlab.KvlabError, match="past the limit"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 250e6
    finally:
        tracemalloc.stop()


def test_an_array_and_plain_text_may_be_one_line_past_the_limit(tmp_path):
    texts = ["word " * 100_000] * (text_files.LONGEST_LINE // 500_000 + 2)
    (tmp_path / "a.json").write_text(json.dumps([{"text": x} for x in texts]))
    (tmp_path / "a.txt").write_text("".join(texts))
    assert documents([tmp_path / "a.json", tmp_path / "a.txt"]) == [*texts, "".join(texts)]
