"""SHIM"""

from types import SimpleNamespace

from kvlab.cli.inputs import read_prompts
from kvlab.retention import make_policy


def Prompts(**flags):  # type: ignore  # noqa
    return SimpleNamespace(read=lambda: read_prompts(**flags))


def Retention(policy="full", **flags):  # type: ignore  # noqa
    return SimpleNamespace(make=lambda: make_policy(policy, **flags))
