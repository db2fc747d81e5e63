"""A setting has the value that a person would read in the file, or it is refused."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import kvlab
from kvlab.configs import io
from kvlab.configs.yaml_text import to_yaml

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("configs") / "mine.yaml"

    def read(text):
        path.write_text(text, "utf-8")
        return flat(kvlab.read_config(path))

    return read


def flat(config):
    return io.flatten(io.to_dict(config))


def with_set(*assignments):
    return flat(io.resolve(kvlab.Config(), io.parse_overrides(assignments)))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.steps", "0100", 100),
        ("train.steps", "089", 89),
        ("train.steps", "+010", 10),
        ("train.steps", "1_000", 1000),
        ("train.steps", "1e3", 1000),
        ("train.steps", "0x10", 16),
        ("train.steps", "0o10", 8),
        ("rope_base", "010000", 10_000),
        ("train.learning_rate", "3e-4", 0.0003),
        ("sampling.temperature", "1.000", 1),
        ("sampling.stop_tokens", "[010, 2,3]", [10, 2, 3]),
        ("train.remat", "yes", True),
        ("tie_embeddings", "Off", False),
        ("tie_embeddings", "FALSE", False),
        ("train.clip_norm", "null", None),
        ("data.tfds_dir", "~", None),
        *(
            ("data.text_field", text, text)
            for text in ("no", "on", "true", "007", "1.10", "1e3", "1:30", "=", ".nan", "<<")
        ),
        ("data.split", "2024-01-02", "2024-01-02"),
        ("data.tfds_dir", "2024-13-45", "2024-13-45"),
        ("data.split", "'null'", "null"),
    ],
)
def test_a_value_means_what_it_says(read, key, text, value):
    assert read(f"{key}: {text}")[key] == value
    assert with_set(f"{key}={text}")[key] == value


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("train.steps", "1:30", "'1:30'"),
        ("rope_base", "190:20:30.15", "valid number"),
        ("train.steps", "2024-13-45", "'2024-13-45'"),
        ("train.steps", "yes", "'yes'"),
        ("train.steps", "1,000", "'1,000'"),
        ("train.steps", "10.000", "may mean 10 or 10000"),
        ("train.learning_rate", "0,001", "'0,001'"),
        ("train.learning_rate", "1e999", "finite"),
        ("sampling.stop_tokens", "[128,001]", "a comma splits"),
        ("train.steps", "!!timestamp 2024-13-45", "tag"),
        ("data.split", '"\\UFFFFFFFF"', "Correct it"),
        ("data.tfds_dir", "####", "starts a comment"),
        ("data.split", "a ####", "starts a comment"),
    ],
)
def test_a_doubtful_value_is_refused(read, key, text, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        read(f"{key}: {text}")
    with pytest.raises(kvlab.KvlabError, match=message):
        with_set(f"{key}={text}")


def test_anchors_and_merges_keep_their_meaning(read):
    found = read("gqa: &g {num_kv_heads: 4}\nlrkv: {<<: *g, key_rank: &r 2, value_rank: *r}")
    assert [found[f"lrkv.{x}"] for x in ("num_kv_heads", "key_rank", "value_rank")] == [4, 2, 2]
    assert read("train: {steps: 9, <<: [{steps: 7}, {beta1: 0.5}]}")["train.steps"] == 9


def test_a_setting_given_twice_is_refused(read):
    with pytest.raises(kvlab.KvlabError, match=r"line 2: 'train.steps' is set twice.* line 1"):
        read("train.steps: 7\ntrain: {steps: 9}")
    with pytest.raises(kvlab.KvlabError, match="set twice, to 7 and to 9"):
        kvlab.preset("tiny", **{"train.steps": 7}, train={"steps": 9})
    assert read("preset: tiny\ntrain.steps: 7\ntrain: {beta1: 0.5}")["train.steps"] == 7


def test_in_python_a_named_argument_overrides_settings(caplog):
    assert io.combine({"train": {"steps": 9}}, {"train.steps": 7}) == {"train.steps": 7}
    assert "the named argument's 7 is used" in caplog.text


def test_the_released_files_read_as_pyyaml_reads_them():
    fixture = Path(__file__).parents[1] / "fixtures/format-1/config.yaml"
    for path in (fixture, *Path(io.__file__).parent.glob("presets/*.yaml")):
        stated = yaml.safe_load(path.read_text())
        del stated["format_version"]
        assert kvlab.read_config(path) == io.resolve(stated.pop("preset", kvlab.Config()), stated)


LOOKS_TYPED = st.text("0123456789eoxb_.:-+", min_size=1, max_size=6) | st.sampled_from(
    ["no", "Yes", "y", "OFF", "null", "~", "", "true", "2024-01-02", "a ## b", "##", "1,000"]
)
POSITIVE = st.floats(1e-30, 1e30)
VALUES = {
    "num_layers": st.integers(1, 12),
    "norm_epsilon": POSITIVE,
    "qk_norm": st.booleans(),
    "train.steps": st.integers(1, 10**9),
    "train.val_tokens": st.integers(1, 10**15),
    "train.learning_rate": POSITIVE,
    "train.clip_norm": st.none() | POSITIVE,
    "sampling.stop_tokens": st.lists(st.integers(0, 10**6), max_size=4),
    "data.text_field": LOOKS_TYPED | st.text(max_size=8),
    "data.tfds_dir": st.none() | LOOKS_TYPED,
}
CHANGES = st.fixed_dictionaries({}, optional=VALUES)
DEFAULTS = flat(kvlab.Config())


@st.composite
def spellings(draw, key):
    case = draw(st.sampled_from([str.lower, str.upper, str.title]))
    return case(key.replace("_", draw(st.sampled_from("_- "))))


@st.composite
def numerals(draw, number):
    zeros = "0" * draw(st.integers(0, 3))
    return draw(st.sampled_from([f"{zeros}{number}", f"+{zeros}{number}", f"{number:_}"]))


@quick
@given(CHANGES, st.sampled_from([False, None, True]))
def test_what_pyyaml_writes_reads_to_equal_values(read, changes, flow):
    """The first two releases wrote their configs with PyYAML."""
    stored = io.to_dict(io.from_dict(changes))
    assert read(yaml.safe_dump(stored, default_flow_style=flow)) == DEFAULTS | changes


@quick
@given(CHANGES)
def test_what_kvlab_writes_reads_to_equal_values(read, changes):
    assert read(to_yaml(io.to_dict(io.from_dict(changes)))) == DEFAULTS | changes


@quick
@given(CHANGES, st.data())
def test_any_spelling_gives_the_same_config(read, changes, data):
    typed = {
        data.draw(spellings(key)): (
            data.draw(numerals(x)) if type(x) is int else json.dumps(x, ensure_ascii=False)
        )
        for key, x in changes.items()
        if not isinstance(x, str) or x.isprintable()
    }
    expected = DEFAULTS | {k: x for k, x in changes.items() if str(x).isprintable()}
    assert with_set(*(f"{key}={text}" for key, text in typed.items())) == expected
    assert read("".join(f"{k}: {x}\n" for k, x in typed.items()) + "format_version: 1") == expected


@quick
@given(st.sampled_from([key for key in DEFAULTS if "." in key]), st.data())
def test_two_spellings_of_one_setting_are_refused(read, key, data):
    pairs = []
    for value in ("1", "2"):
        name = data.draw(spellings(key))
        section, _, field = name.partition(".")
        pairs.append(
            data.draw(st.sampled_from([(name, value), (section, f"{{{field}: {value}}}")]))
        )
    with pytest.raises(kvlab.KvlabError, match="set twice"):
        read("\n".join(map(": ".join, pairs)))
    with pytest.raises(kvlab.KvlabError, match="set twice"):
        with_set(*map("=".join, pairs))


PIECES = [
    *("train", "steps", "preset", "tiny", "attention", "biases", "format_version", "<<", "? "),
    *(": ", "\n", "  ", "- ", "[", "]", "{", "}", ",", "&a ", "*a", "!!int ", "!!set ", "'", "#"),
    *("0", "09", "1:2", "2024-13-45", "0x", "_", ".", "~", "=", "\t", "---\n", "|", "%"),
]


@settings(quick, max_examples=200)
@given(st.sampled_from(["preset", *DEFAULTS]), st.lists(st.sampled_from(PIECES), max_size=8))
def test_any_text_gives_a_config_or_a_kvlab_error(read, key, pieces):
    try:
        found = read(f"{key}: {''.join(pieces)}")
    except kvlab.KvlabError as error:
        refusal = str(error)
    else:
        assert found.keys() == DEFAULTS.keys()
        return
    assert "mine.yaml" in refusal


def test_replace_checks_the_limits():
    with pytest.raises(kvlab.KvlabError, match="limit is 1,024"):
        dataclasses.replace(kvlab.Config(), num_layers=10_000_000)
