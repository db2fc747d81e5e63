"""The constructed reasoning tasks."""

import itertools
import re

from kvlab.configs.sections import DataConfig
from kvlab.data import sums
from kvlab.data.sources import find_source
from kvlab.io import files


def test_the_generated_task():
    test, train = (dict(sums.problems(split)) for split in ("test", "train"))
    assert not test.keys() & train.keys()
    assert next(iter(test.items())) == ("40403422?", "EJMT")
    question, trace = next(sums.traces()).split("?")
    assert "".join(re.findall(r"=(.)", trace)) == trace[-5:-1] == train[f"{question}?"]
    assert files.digest(list(itertools.islice(sums.traces(), 100))) == "690e7efc"  # as stored runs


def test_scattered_results_stand_at_the_steps_that_the_question_names():
    places = set()
    for text in itertools.islice(sums.traces(sums.SCATTERED), 200):
        question, trace = text.split("?")
        asked = enumerate(re.findall(r"(\D)(\d)(\d)", question))
        results = [(x, chr(ord("A") + 5 * n + (int(a) + int(b)) % 5)) for n, (x, a, b) in asked]
        assert re.findall(r"(.)=(.)", trace) == results
        assert trace[-5:-1] == "".join(result for _, result in results)
        places |= {step for step, _ in results}
    assert len(places) == 24


def test_each_generated_task_has_its_own_cached_tokens():
    sources = (find_source(name, DataConfig()) for name in sums.NAMES)
    assert len({x.variant for x in sources}) == 2
