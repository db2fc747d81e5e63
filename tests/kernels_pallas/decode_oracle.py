"""Decode attention as a float64 loop over heads, and a check against it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from kvlab.kernels_pallas import DotScores, Quantized, RebuiltScores, decode_attention
from kvlab.kernels_pallas.decode.scores import Spans, unchanged
from tests.kernels_pallas.support import assert_close, runnable

FORMS = ["gqa", "mla", "lrkv-scaled", "lrkv-rebuilt-normed", "mqa", "lrkv", "lrkv-rebuilt"]


def make_case(form, lengths, capacity, *, heads=6, groups=3, key=24, value=40, rank=10, dtype=None):
    """Unfilled slots hold NaN, so that using one shows."""
    rng = np.random.default_rng(0)
    dtype = dtype or np.float32
    filled = np.arange(capacity) < np.array(lengths)[:, None, None, None]

    def cached(groups, width):
        x = rng.normal(size=(len(lengths), groups, width, capacity))
        return np.where(filled, x, np.nan).astype(dtype)

    def query(width):
        return (rng.normal(size=(len(lengths), heads, width)) * width**-0.5).astype(dtype)

    if form in ("mqa", "gqa"):
        groups = 1 if form == "mqa" else groups
        return DotScores((query(key),), (cached(groups, key),)), (cached(groups, value),)
    if form == "mla":
        return DotScores((query(value), query(key)), (cached(1, value), cached(1, key))), None
    keys, values = (cached(1, key), cached(groups, rank)), (cached(1, value), cached(groups, 5))
    if "rebuilt" not in form:
        scale = np.abs(cached(groups, 1)) if form == "lrkv-scaled" else None
        return DotScores((query(key), query(rank)), keys, scale), values
    q = query(key)
    first, second = np.split(q, 2, axis=-1)
    return RebuiltScores(
        q,
        np.concatenate([second, -first], axis=-1),
        *keys,
        positions=rng.integers(0, 100, (len(lengths), 1, 1, capacity), np.int32),
        up=(rng.normal(size=(groups, key, rank)) * rank**-0.5).astype(dtype),
        frequencies=np.tile(0.7 ** np.arange(key // 2, dtype=np.float32), 2)[None, :, None],
        gain=rng.uniform(0.5, 2, (1, key, 1)).astype(np.float32) if "normed" in form else None,
    ), values


def quantized(scores, values, key_bits, value_bits):
    """Random codes take the place of each part of even width. Unfilled slots' scales are NaN.

    Negative bits give symmetric codes.
    """
    rng = np.random.default_rng(1)

    def coded(x, bits):
        batch, groups, width, slots = x.shape
        bits, is_symmetric = abs(bits), bits < 0
        if width % 2 or width * bits % 8:
            return x
        codes = rng.integers(-128, 128, (batch, groups, width * bits // 8, slots), np.int8)
        scale = (x[:, :, :1] / 2 ** (bits - 1)).astype(jnp.bfloat16)
        offset = x[:, :, 1:2].astype(scale.dtype) if bits == 4 and not is_symmetric else None
        return Quantized(codes, scale, offset, bits, is_symmetric)

    keys = scores.map(unchanged, lambda x: coded(x, key_bits), unchanged)
    return keys, values and tuple(coded(x, value_bits) for x in values)


def masked(scores, values, groups):
    """Hides most slots, in this many groups of heads."""
    shape = (len(scores.queries[0]), groups, 1, scores.keys[0].shape[-1])
    return replace(scores, mask=np.random.default_rng(2).random(shape) < 0.25), values


def pooled(scores, values, offsets, shards, slots, alignment):
    """Lays each group's slots at its offset in a pool, which is otherwise NaN."""
    longest = scores.keys[0].shape[-1]

    def pool(x):
        filler = 99 if x.dtype == np.int8 else np.nan
        whole = np.full((len(x), shards, x.shape[2], slots), filler, x.dtype)
        for group in np.argsort(offsets):  # so that a head's unfilled slots may be the next one's
            at = slice(offsets[group], offsets[group] + longest)
            whole[:, group * shards // len(offsets), :, at] = x[:, group]
        return whole

    keys, key_scale, values = jax.tree.map(pool, (scores.keys, scores.key_scale, values))
    spans = Spans(np.array(offsets, np.int32), longest, alignment)
    return replace(scores, keys=keys, key_scale=key_scale), values, spans


def as_float64(x):
    if not isinstance(x, Quantized):
        return np.asarray(x).astype(np.float64)
    codes = np.asarray(x.codes)
    if x.bits == 4:
        codes = np.concatenate(np.divmod(codes.view(np.uint8), 16)[::-1], axis=2)
    if x.bits == 3:
        low, high = np.split(codes.view(np.uint8), [x.shape[2] // 4], axis=2)
        low = np.concatenate([low // 4**n % 4 for n in range(4)], axis=2)
        codes = low + 4 * np.concatenate([high // 2**n % 2 for n in range(8)], axis=2)
    if x.is_symmetric:
        codes = 2.0 * codes + 1 - 2**x.bits
    return codes * as_float64(x.scale) + (0 if x.offset is None else as_float64(x.offset))


def _one_head(scores, values, row, head, length):
    heads = scores.queries[0].shape[1]

    def mine(x):
        return x[row, head * x.shape[1] // heads, :, :length]

    queries = [q[row, head].astype(np.float64) for q in scores.queries]
    if isinstance(scores, DotScores):
        logits = sum(q @ mine(k) for q, k in zip(queries, scores.keys, strict=True))
        logits *= 1 if scores.key_scale is None else mine(scores.key_scale)[0]
    else:
        up = scores.up[head * len(scores.up) // heads].astype(np.float64)
        k = mine(scores.shared) + up @ mine(scores.residual)
        if scores.gain is not None:
            k = scores.gain[0] * k / np.sqrt(np.mean(k**2, axis=0) + 1e-6)
        half = len(k) // 2
        turn = np.exp(1j * scores.frequencies[0, :half] * mine(scores.positions))
        rotated = (k[:half] + 1j * k[half:]) * turn
        logits = queries[0] @ np.concatenate([rotated.real, rotated.imag])
    if scores.mask is not None:
        logits[mine(scores.mask)[0] == 0] = -np.inf
    log_sum_exp = np.logaddexp.reduce(logits)
    mass = np.exp(logits - max(log_sum_exp, -1e30))
    return [mine(v) @ mass for v in values], mass, log_sum_exp


def check(implementation, scores, values, lengths, tolerance=1e-5, return_mass=True, pool=None):
    """`pool` is the same cache from `pooled`, and then `lengths` are by group."""
    *cache, spans = pool or (scores, values, None)
    lengths = np.array(lengths)
    with runnable(implementation):
        outputs, mass, log_sum_exp = decode_attention(
            *cache,
            jnp.array(lengths),
            spans=spans,
            return_mass=return_mass,
            return_log_sum_exp=True,
            implementation=implementation,
        )
    assert {x.dtype for x in outputs} == {scores.queries[0].dtype}
    scores = scores.map(unchanged, as_float64, unchanged)
    values = [*map(as_float64, values or scores.keys[:1])]
    rows = scores.queries[0].shape[:2]
    wanted = [np.zeros((*rows, v.shape[2])) for v in values]
    wanted_mass = np.zeros((*rows, values[0].shape[-1]))
    wanted_log = np.full(rows, -np.inf)
    for row, head in np.ndindex(rows):
        if length := lengths[row].flat[head * lengths[row].size // rows[1]]:
            found = _one_head(scores, values, row, head, length)
            parts, wanted_mass[row, head, :length], wanted_log[row, head] = found
            for array, part in zip(wanted, parts, strict=True):
                array[row, head] = part
    for got, expected in zip(outputs, wanted, strict=True):
        assert_close(got, expected, tolerance, "output")
    np.testing.assert_allclose(log_sum_exp, wanted_log, atol=10 * tolerance)
    if return_mass:
        assert_close(mass, wanted_mass, tolerance, "mass")
    else:
        assert mass is None
