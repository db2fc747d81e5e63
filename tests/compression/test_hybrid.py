import numpy as np
import pytest

import kvlab
from kvlab.compression.hybrid import to_hybrid
from kvlab.data.corpus import Batch
from kvlab.model.weights import named_arrays, with_arrays
from tests.support import TEXT, assert_same_arrays, random_model, random_tokens, trainable_config

CONFIG = trainable_config(num_layers=2, attention="mqa", biases=["qkv"])
QUICK = {"context": 16, "calibration_tokens": 1024, "batch_size": 8, "progress": False}


@pytest.mark.slow
def test_the_layer_that_matters_stays_and_the_others_start_from_their_projections():
    arrays = named_arrays(model := random_model(trainable_config(num_layers=3, attention="mqa")))
    quiet = {x: 0.01 * arrays[x] for x in (f"blocks.{i}.attention.output.kernel" for i in (0, 2))}
    ids = np.ones((16, 16), np.int32)
    batch = Batch(random_tokens(16, 16), ids, ids, ids > 0)
    hybrid = to_hybrid(model := with_arrays(model, arrays | quiet), "kda", 1, [batch])
    assert hybrid.config.layer_variants == ("kda", "mqa", "kda")
    assert_same_arrays(hybrid.blocks[1], model.blocks[1])
    old = model.blocks[2].attention
    query, key, value = (x.kernel[...] for x in (old.query, old.key, old.value))
    expected = np.hstack([query, key, key, value, value])
    np.testing.assert_array_equal(hybrid.blocks[2].attention.qkv.kernel[...], expected)


@pytest.mark.slow
def test_distilling_a_hybrid_lowers_its_kl_and_resumes(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    model = random_model(CONFIG)
    options = QUICK | {"method": "hybrid", "cache_ratio": 0.5, "sampled_share": 0}
    fitted = kvlab.compress(model, text, **options)
    distilled = kvlab.compress(model, text, steps=90, out=tmp_path / "run", **options)
    assert distilled.cache_ratio == pytest.approx(1 / 2)
    assert distilled.kl < 0.7 * fitted.kl
    before, after = (named_arrays(x) for x in (model, distilled.model))
    assert not np.array_equal(before["blocks.0.mlp.up.kernel"], after["blocks.0.mlp.up.kernel"])
    assert np.array_equal(before["embedding"], after["embedding"])
    again = kvlab.compress(model, text, steps=90, out=tmp_path / "run", **options)
    assert_same_arrays(again.model, distilled.model)


@pytest.mark.parametrize(
    ("changes", "ratio", "message"),
    [
        ({}, 0.25, "from 1 to 2 of this model's 3 layers.*such as 0.5"),
        ({}, 1, "from 1 to 2"),
        ({"attention": ["gdn", "gdn", "mha"]}, 0.5, "linear attention or sliding windows already"),
        ({"window_layers": [0]}, 0.5, "sliding windows already"),
    ],
)
def test_a_hybrid_that_cannot_be_made_is_refused(changes, ratio, message):
    model = random_model(trainable_config(num_layers=3, **changes))
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.compress(model, method="hybrid", cache_ratio=ratio)
