"""Feeds given tokens through the rounds of decoding, for teacher-forced scoring."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from kvlab.inference.step import compiled_step, decodes_from_host, step
from kvlab.inference.two_caches.choosing import small_cache
from kvlab.inference.two_caches.full_pass import Check
from kvlab.model.cache import Cache
from kvlab.model.split import SplitModel
from kvlab.retention.two_caches import Division


def predictions(
    model: SplitModel, cache: Cache, division: Division, targets: np.ndarray, counts: np.ndarray
) -> Iterator[tuple[jax.Array, np.ndarray, np.ndarray]]:
    """Yields the logits that decoding would sample each target from, all but a row's first.

    With them come each row's index of that target, and the rows for which they count.
    """
    policy: Any = cache.policy
    width, fed = policy.most_drafts + 1, np.zeros(len(counts), np.int32)
    drafts = np.full_like(fed, width - 1) if policy.checks_drafts else division.drafts
    while (sizes := np.clip(counts - 1 - fed, 0, drafts + 1).astype(np.int32)).any():
        places = np.minimum(fed[:, None] + np.arange(width), targets.shape[1] - 1)
        tokens = np.take_along_axis(targets, places, axis=1).astype(np.int32)
        if not policy.checks_drafts:
            small = small_cache(model, cache, division)
            for index in range((drafted := np.minimum(sizes, drafts)).max()):
                real = index < drafted
                logits, small = _step(model, small, tokens[:, index, None], real[:, None])
                yield logits, fed + index + 1, real
            del small
            if not (sizes > drafts).any():
                return
        check = Check(model, cache, tokens, sizes)
        if policy.checks_drafts:
            for index, logits in enumerate(check.logits().swapaxes(0, 1)):
                yield logits, fed + index + 1, index < sizes
        else:
            yield check.last_logits(), fed + sizes, sizes > drafts
        cache, fed = check.keep(sizes), fed + sizes


def _step(model: SplitModel, cache: Cache, tokens: Any, real: Any) -> tuple[jax.Array, Cache]:
    if decodes_from_host(model):
        return step(model, cache, tokens, real)
    return compiled_step(model.model, cache, tokens, real, False, None)
