import re

import pytest

import kvlab
from tests.support import trainable_config

pytestmark = pytest.mark.benchmarks


def test_train_compile(run):
    kvlab.write_config(trainable_config(), "small.yaml")
    flags = "--layers 1 --devices 1 --steps 1 --preset small.yaml --attention mha"
    printed = run("speed.train_compile", flags)
    seconds = re.fullmatch(r"1 layers: (.*) s \(1.00x\), (.*) CPU s \(1.00x\)\n", printed).groups()
    assert all(float(x) > 0.5 for x in seconds)  # importing JAX alone takes longer
