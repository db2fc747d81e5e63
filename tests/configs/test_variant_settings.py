"""The settings of a user's own attention variant."""

import json
from dataclasses import dataclass, make_dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import kvlab
from kvlab.attention import linear, register
from kvlab.configs import io
from tests.cli.support import run, run_json
from tests.plugin import TiedKeysAndValues
from tests.support import TEXT, trainable_config


@dataclass(frozen=True)
class NarrowSettings:
    rank: int = 2
    note: str = ""
    scales: tuple[float, ...] = ()

    def __post_init__(self):
        if self.rank < 1:
            raise ValueError("rank must be positive")


@register("narrow-tied", settings=NarrowSettings)
class Narrow(TiedKeysAndValues):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.down = linear(config.width, config.settings.rank, config, rngs)
        self.both = linear(config.settings.rank, config.num_heads * config.head_dim, config, rngs)

    def compress(self, x, positions):
        return super().compress(self.down(x), positions)


def test_python_yaml_and_overrides_give_one_hashable_config(tmp_path):
    own = NarrowSettings(4, "007", (1.0, 2.0))
    config = kvlab.preset("tiny", attention="narrow-tied", narrow_tied=own)
    section = "narrow-tied:\n  rank: 4\n  note: 007\n  scales: [1, 2]\n"
    (tmp_path / "a.yaml").write_text(f"preset: tiny\nattention: narrow-tied\n{section}")
    kvlab.write_config(config, tmp_path / "b.yaml")
    flags = ["narrow-tied.rank=4", "narrow-tied.note=007", "narrow_tied.scales=[1,2]"]
    others = {
        kvlab.read_config(tmp_path / "a.yaml"),
        kvlab.read_config(tmp_path / "b.yaml"),
        io.resolve("tiny", io.parse_overrides([*flags, "attention=narrow-tied"])),
        replace(kvlab.preset("tiny"), attention="narrow-tied", variants={"narrow-tied": own}),
        replace(kvlab.preset("tiny", narrow_tied=own), attention="narrow-tied"),
    }
    assert others == {config}
    assert config.layer(0, "float32").settings == own


def test_only_a_config_that_uses_the_variant_stores_its_settings():
    assert not {"variants", "narrow_tied"} & io.to_dict(kvlab.Config()).keys()
    stored = io.to_dict(config := kvlab.Config(attention="narrow-tied"))
    assert stored["narrow_tied"] == {"rank": 2, "note": "", "scales": []}
    assert io.resolve(config, {"attention": "mha"}) == kvlab.Config()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"narrow_tied.rank": "wide"}, "narrow_tied.rank = 'wide': .*integer"),
        ({"narrow_tied.rank": True}, "expected a number"),
        ({"narrow_tied.rank": 0}, "rank must be positive"),
        ({"narrow_tied.rnak": 1}, "Did you mean 'narrow_tied.rank'"),
        ({"absent.rank": 1}, "--plugin"),
    ],
)
def test_a_wrong_value_is_named(changes, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        io.from_dict(changes)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("train", NarrowSettings, "already have a setting"),
        ("a", make_dataclass("A", [("x", int, 1)]), "frozen=True"),
        ("a", make_dataclass("A", [("x", int)], frozen=True), "A.x has no default"),
        ("a", make_dataclass("A", [("x", list[int], ())], frozen=True), "a.x is a list"),
    ],
)
def test_a_class_that_a_config_cannot_hold_is_refused(name, kind, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        register(name, settings=kind)


def test_settings_are_saved_with_a_run_and_belong_to_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    kvlab.write_config(trainable_config(attention="narrow-tied"), "small.yaml")
    train = ("train", "small.yaml", "--data", "text.txt", "--out", "run", "--set")
    run_json(capsys, *train, "narrow-tied.rank=3")
    model = kvlab.load("run")
    assert model.config.settings_of("narrow-tied") == NarrowSettings(rank=3)
    assert np.shape(model.blocks[0].attention.down.kernel[...]) == (32, 3)
    assert json.loads(Path("run/run.json").read_text())["narrow_tied.rank"] == 3
    assert "narrow_tied.rank" in run(capsys, *train, "narrow-tied.rank=4", status=2).err
