"""The method that `compress` chooses, and the arithmetic that it reports, from shapes alone."""

import pytest

from kvlab.compression.methods import decode_flops, method_and_ranks
from kvlab.model.building import abstract_model
from tests.support import small_config


def source(groups, **changes):
    return abstract_model(small_config(attention="gqa", gqa={"num_kv_heads": groups}, **changes))


@pytest.mark.parametrize(
    ("groups", "changes", "ratio", "expected"),
    [
        (2, {}, 0.5, ("mla", None)),
        (3, {}, 0.84, ("lrkv-values", "greedy")),
        (6, {}, 0.5, ("gqa", None)),
        (3, {}, 0.5, ("mla", None)),
        (3, {"qk_norm": True}, 0.5, ("lrkv", "greedy")),
        (3, {"window_layers": [0], "window_size": 8}, 0.84, ("lrkv-values", "uniform")),
        (6, {"positions": "learned"}, 0.5, ("lrkv", "greedy")),
    ],
)
def test_rebuilt_keys_are_the_last_resort(groups, changes, ratio, expected):
    assert method_and_ranks(source(groups, **changes), ratio, None, None, {}) == expected


def test_ranks_imply_lrkv_and_a_stored_run_keeps_its_method():
    model, stored = source(2), {"method": "lrkv", "ranks": "learned"}
    assert method_and_ranks(model, 0.5, None, "uniform", {}) == ("lrkv", "uniform")
    assert method_and_ranks(model, 0.5, None, None, stored) == ("lrkv", "learned")
    assert method_and_ranks(model, 0.5, "gqa", None, stored) == ("gqa", None)


@pytest.mark.parametrize(
    ("changes", "products"),
    [  # for 6 heads of 16, ranks of 4 and 5, and a latent of 20 + 8
        ({"attention": "gqa"}, 6 * (16 + 16)),
        ({"attention": "mla"}, 6 * (28 + 20)),
        ({"attention": "lrkv"}, 6 * (4 * 16 + 16 + 21)),
        ({"attention": "lrkv", "lrkv.rotary": "factored"}, 6 * (20 + 21)),
        ({"attention": "lrkv", "lrkv.whole_keys": True}, 6 * (16 + 21)),
    ],
)
def test_the_arithmetic_of_one_more_cached_token(changes, products):
    model = abstract_model(small_config(num_layers=1, **changes))
    assert decode_flops(model, 11) - decode_flops(model, 10) == 2 * products
