import dataclasses

import pytest

import kvlab
from kvlab.configs import io


def test_one_override_changes_one_field():
    before = io.flatten(io.to_dict(kvlab.preset("tiny")))
    after = io.flatten(io.to_dict(io.resolve("tiny", io.parse_overrides(["lrkv.key_rank=4"]))))
    assert {key: after[key] for key in after if after[key] != before[key]} == {"lrkv.key_rank": 4}


def test_a_saved_config_loads_to_an_equal_one(tmp_path):
    config = kvlab.preset("tiny", attention=["lrkv", "kda"], lrkv={"key_rank": [1, 2, 3, 4]})
    kvlab.write_config(config, tmp_path / "mine.yaml")
    assert kvlab.read_config(tmp_path / "mine.yaml") == config


def test_a_preset_is_written_by_its_name(tmp_path):
    kvlab.write_config("tiny-moe", tmp_path / "mine.yaml")
    assert kvlab.read_config(tmp_path / "mine.yaml") == kvlab.preset("tiny-moe")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kvlab.preset(["tiny"]), "Unknown preset"),
        (lambda: kvlab.read_config(None), "must be given as a path"),
        (lambda: kvlab.write_config({"width": 8}, "a.yaml"), "Expected a config"),
        (lambda: kvlab.write_config("tiny", 5), "must be given as a path"),
        (lambda: io.resolve("tiny", "width=8"), "must be a dict"),
        (lambda: kvlab.Config(width="wide"), "width = 'wide'"),
        (lambda: kvlab.Config(variants=5), "must map names"),
        (lambda: kvlab.Config(widht=8), "widht"),
        (lambda: kvlab.Config(train={"steps": None}), "train.steps = None"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused(call, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        call()


def test_yaml_changes_a_preset(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("preset: tiny\nattention: mla\ntrain:\n  learning_rate: 3e-4\n")
    assert kvlab.read_config(path) == kvlab.preset(
        "tiny", attention="mla", train={"learning_rate": 0.0003}
    )


def test_a_config_is_frozen_and_replace_checks_it():
    config = kvlab.preset("tiny")
    assert dataclasses.replace(config, attention="gdn-h").layer_variants == (*["gdn"] * 3, "mla")
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.width = 1
    with pytest.raises(kvlab.KvlabError, match="Did you mean 'lrkv'"):
        dataclasses.replace(config, attention="lrvk")


def test_kimi_linear_puts_mla_at_every_fourth_layer_and_the_last():
    layers = kvlab.preset("tiny", attention="kimi-linear", num_layers=27).layer_variants
    assert [n for n, name in enumerate(layers, 1) if name == "mla"] == [4, 8, 12, 16, 20, 24, 27]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layer": 2}, "Did you mean 'num_layers'"),
        ({"key_rank": 2}, "Did you mean 'lrkv.key_rank'"),
        ({"lrkv": 2}, "is a section"),
        ({"width": 0}, "width = 0"),
        ({"width": True}, "not true or false"),
        ({"width": 1.5}, "width = 1.5"),
        ({"head_dim": 7}, "must be even"),
        ({"train.learning_rate": float("nan")}, "finite"),
        ({"moe": {"num_experts": 2, "top_k": 3}}, "moe.top_k = 3"),
        ({"attention": "gqa", "num_heads": 3}, "gqa.num_kv_heads = 2"),
        ({"attention": ["mha"] * 3}, "3 entries"),
        ({"attention": "lrkv", "lrkv.key_rank": 33}, "at most head_dim"),
        ({"attention": "lrkv", "lrkv.key_rank": [1, 2]}, "2 ranks for 4 layers"),
        ({"attention": "lrkv", "lrkv.key_rank": 3, "lrkv.rotary": "factored"}, "must be even"),
    ],
)
def test_a_wrong_setting_is_named(changes, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        io.resolve("tiny", changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("width: 8\nwidth: 16\n", "line 2: 'width' is set twice"),
        ("width: [8\n", "line 2"),
        ("width:\xa08\ncontext: 8\n", "no-break spaces"),
        ("", "must hold settings"),
        ("preset: tinny\n", "Did you mean 'tiny'"),
        ("format_version: 99\n", "format version 99"),
        ("width: !!python/name:os.getcwd\n", "constructor"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text, "utf-8")
    with pytest.raises(kvlab.KvlabError, match=rf"mine\.yaml.*{message}"):
        kvlab.read_config(tmp_path / "mine.yaml")
