import pytest

import kvlab
from tests.support import TEXT, assert_same_arrays, files_in, trainable_config

CONFIG = trainable_config(train={"decay": "wsd", "decay_share": 0.3, "keep_checkpoints": 1})


@pytest.mark.slow
def test_an_extended_run_is_the_longer_run_and_keeps_the_shorter_ones_model(tmp_path):
    (data := tmp_path / "text.txt").write_text(TEXT)
    short = kvlab.fit(CONFIG, data, out=(out := tmp_path / "run"))
    assert sorted(x.name for x in (out / "checkpoints").iterdir()) == ["4", "6"]
    extended, unbroken = (kvlab.fit(CONFIG, data, steps=10, out=x) for x in (out, None))
    assert_same_arrays(extended.model, unbroken.model)
    assert [x["loss"] for x in extended.metrics] == [x["loss"] for x in unbroken.metrics]
    assert_same_arrays(kvlab.load(out / "checkpoints" / "ended-at-6-6"), short.model)
    before = files_in(out)
    for changes, message in [
        ({"steps": 6}, "train.steps is 10 there and 6 here"),
        ({"steps": 20, "seed": 1}, "seed is 0 there and 1 here"),
    ]:
        with pytest.raises(kvlab.KvlabError, match=message):
            kvlab.fit(CONFIG, data, out=out, **changes)
    assert files_in(out) == before


@pytest.mark.slow
def test_an_extended_run_keeps_the_ranks_that_it_learned(tmp_path):
    (data := tmp_path / "text.txt").write_text(TEXT)
    options = {"attention": "lrkv", "learn_ranks": True, "out": tmp_path / "run"}
    short = kvlab.fit(CONFIG, data, **options)
    search = files_in(tmp_path / "run" / "rank-search" / "checkpoints")
    for _ in range(2):  # the second only finds it finished
        longer = kvlab.fit(CONFIG, data, steps=10, **options)
        assert [x["step"] for x in longer.metrics] == [*range(1, 11)]
    assert longer.model.config.lrkv_ranks == short.model.config.lrkv_ranks
    assert [x["loss"] for x in longer.metrics[:5]] == [x["loss"] for x in short.metrics[:5]]
    assert files_in(tmp_path / "run" / "rank-search" / "checkpoints") == search
