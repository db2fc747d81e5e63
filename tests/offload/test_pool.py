"""The policies, on routes that are made up."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvlab
from kvlab.offload.policies import POLICIES, halve
from kvlab.offload.pool import Pool
from kvlab.offload.traces import Routed, Trace


class Checked:
    expert_bytes = 10

    def __init__(self):
        self.held, self.ran = {}, []

    def load(self, slot, layer, expert):
        assert (layer, expert) not in self.held.values()
        self.held[slot] = (layer, expert)

    def run(self, slot, expert):
        assert self.held[slot][1] == expert
        self.ran.append(self.held[slot])


def trace_of(*sequences, experts=4):
    """Each is [time, layer, choice], with a prompt of one token."""
    routes = [np.array(x) for x in sequences]
    return Trace("", experts, 1000, [Routed(np.arange(len(x)), x, x, np.array(1)) for x in routes])


def test_lru_equals_a_count_by_hand():
    pool = Pool(Checked(), POLICIES["lru"], layers=1, experts=4, slots=2)
    # Hits: none; 0; none (1 goes); 0 (2 goes); 1 (0 goes for 2, and 1 for 3); 2 and 3.
    for needed in ([0, 1], [0], [2], [0, 1], [1, 2, 3], [2, 3]):
        pool.serve(0, np.array(needed), None)
    assert (pool.traffic.hits, pool.traffic.misses, pool.traffic.bytes_moved) == (5, 6, 60)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(sorted(POLICIES)), st.integers(1, 7), st.integers(1, 3), st.integers(0, 99))
def test_each_needed_expert_runs_once_within_the_slots_whatever_the_forecast(
    name, slots, layers, seed
):
    rng, device = np.random.default_rng(seed), Checked()
    pool = Pool(device, POLICIES[name], layers, 6, slots)
    for _ in range(6):
        pool.begin(rng.random((1, layers, 6)))
        for layer in range(layers):
            needed, guess = (np.unique(rng.integers(6, size=rng.integers(1, 9))) for _ in range(2))
            device.ran.clear()
            pool.serve(layer, needed, guess if layer + 1 < layers else None)
            assert sorted(device.ran) == [(layer, expert) for expert in needed]
    assert max(device.held) < layers * min(slots, 6)


def test_modelled_times_equal_a_timeline_by_hand():
    """A copy takes 100, attention 30 and an expert 10."""
    hardware = {"link_gb_per_s": 0.01, "layer_us": 30, "expert_us": 10, "token_us": 0}
    trace = trace_of([[[0, 1], [2, 3]]])
    lru, perfect = kvlab.replay_routes(trace, 2, expert_policy=["lru", "perfect"], **hardware).runs
    # Each layer: attention, two copies, and the second expert. The first runs during a copy.
    assert (lru.modelled_seconds, lru.modelled_stall_seconds) == pytest.approx((480e-6, 380e-6))
    # Four copies without a gap, and the last expert.
    assert (perfect.modelled_seconds, perfect.hit_ratio) == pytest.approx((410e-6, 1))
    assert lru.bytes_moved == perfect.bytes_moved == 4000


def test_the_scheduler_puts_like_rows_together_and_so_moves_fewer_bytes():
    kinds = np.array([0, 1, 1, 0, 1, 0, 0, 1])
    needs = np.eye(2)[kinds].repeat(3, axis=1) + 0.2 * np.random.default_rng(0).random((8, 6))
    assert len(set(kinds[halve(needs)])) == 1
    assert len(halve(np.ones((7, 6)))) == 4
    trace = trace_of(*([[[2 * kind, 2 * kind + 1]]] * 5 for kind in kinds))
    both = {str(x): kvlab.ExpertPolicy(forecast="perfect", schedule=x) for x in (False, True)}
    plain, scheduled = kvlab.replay_routes(trace, 1, expert_policy=both, batch_size=4).runs
    assert scheduled.bytes_moved < 0.7 * plain.bytes_moved
