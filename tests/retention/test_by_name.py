"""Policies and their settings, written as text."""

from dataclasses import dataclass
from typing import Literal

import pytest

from kvlab import H2O, KvlabError, SnapKV, StreamingLLM
from kvlab.retention import Policy, make_policy
from kvlab.retention.base import POLICIES
from kvlab.retention.by_name import former_identity, label, split_policies, sweep


@dataclass(frozen=True, kw_only=True)
class Mine(Policy):
    weight: float
    marker: str = ""
    layers: tuple[int, ...] = ()
    newest: bool = True
    norm: Literal["l1", "l2"] = "l2"

    def score(self, slots):
        return slots.positions


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(POLICIES, "mine", Mine)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("snapkv:pool=7,interval=4", SnapKV(budget=16, pool=7, interval=4)),
        ("h2o:window=none,budget=16", H2O(budget=16)),
        ("streaming:by-slot=true", StreamingLLM(budget=16, by_slot=True)),
        ("mine:weight=2,marker=007", Mine(budget=16, weight=2.0, marker="007")),
        ("mine:weight=1e-3,marker=####", Mine(budget=16, weight=0.001, marker="####")),
        (
            "mine:layers=[1,2],weight=1,newest=false,norm=l1",
            Mine(budget=16, weight=1.0, layers=(1, 2), newest=False, norm="l1"),
        ),
    ],
)
def test_settings_take_the_type_of_their_field(text, expected):
    assert repr(make_policy(text, budget=16)) == repr(expected)


def test_keep_prompt_overrides_the_class_either_way(monkeypatch):
    monkeypatch.setattr(Mine, "keeps_prompt", True)
    for name, default in (("h2o", 0), ("mine:weight=1", 9)):
        policies = (make_policy(name, budget=16, keep_prompt=x) for x in (None, True, False))
        assert [x.limits(9)[1] for x in policies] == [default, 9, 0]
    with pytest.raises(KvlabError, match="--no-keep-prompt has no effect"):
        make_policy("full", keep_prompt=False)
    with pytest.raises(KvlabError, match="Did you mean 'head'"):
        make_policy("h2o", budget=16, allocation="heads")


def test_the_key_of_answers_saved_by_earlier_versions_is_known():
    shared = "budget=16, sinks=0, window=None, beyond_prompt=False"
    assert former_identity(SnapKV(budget=16)) == [f"SnapKV({shared}, pool=5, interval=None)"]
    own = "weight=1, marker='', layers=(), newest=True, norm='l2'"
    assert former_identity(Mine(budget=16, weight=1))[0] == f"Mine({shared}, {own})"
    changes = [{}, {"keep_prompt": True}, {"keep_prompt": False}, {"allocation": "head"}]
    assert len({former_identity(H2O(budget=16, **x))[0] for x in changes}) == 4


def test_false_is_a_value_where_the_default_is_true():
    assert make_policy("mine:weight=1", budget=8, newest=False, by_slot=False).newest is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("snapkv:pol=7", "Did you mean 'pool'"),
        ("snapkv:pool=wide", "snapkv:pool = 'wide': .*integer"),
        ("snapkv:pool=2.5", "integer"),
        ("snapkv:pool=true", "expected a number"),
        ("snapkv:pool=4", "must be odd"),
        ("snapkv:pool", "KEY=VALUE"),
        ("snapkv:pool=3,pool=5", "set twice"),
        ("snapkv:budget=8", "set twice, to 8 and to 16"),
        ("snapkv:allocation=heads", "'uniform', 'layer' or 'head'"),
        ("pool=3", "follow a name and a colon"),
        ("full:window=3", "has no settings"),
        ("mine", "mine:weight=VALUE"),
        ("mine:weight=nan", "finite"),
        ("mine:weight=1,norm=l3", "'l1' or 'l2'"),
    ],
)
def test_a_wrong_setting_is_named(text, message):
    with pytest.raises(KvlabError, match=message):
        make_policy(text, budget=16)


def test_a_sweep_fills_in_what_a_policy_does_not_state():
    names = split_policies("full, snapkv:pool=7,window=2,h2o,snapkv,h2o:budget=0.5")
    policies = sweep(names, [16], window=4)
    assert policies == [
        None,
        SnapKV(budget=16, pool=7, window=2),
        H2O(budget=16, window=4),
        SnapKV(budget=16, window=4),
        H2O(budget=0.5, window=4),
    ]
    labels = ["full", "snapkv:window=2,pool=7", "h2o", "snapkv:window=4,pool=5", "h2o"]
    assert [label(x, policies) for x in policies] == labels
    with pytest.raises(KvlabError, match="set twice"):
        sweep(["h2o:window=2"], [16], window=4)
