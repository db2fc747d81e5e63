"""Feeds given tokens through the rounds of decoding, for teacher-forced scoring."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from kvlab.inference.step import steps
from kvlab.inference.two_caches.choosing import small_cache
from kvlab.inference.two_caches.full_pass import Check
from kvlab.model.cache import Cache
from kvlab.model.packing import reorder
from kvlab.model.split import SplitModel
from kvlab.retention.two_caches import Division

_at = jax.jit(reorder)


def predictions(
    model: SplitModel, cache: Cache, division: Division, targets: np.ndarray, counts: np.ndarray
) -> Iterator[tuple[jax.Array, np.ndarray, np.ndarray]]:
    """Yields the last layer's outputs from which decoding would sample all targets but the first.

    With them come each row's index of the first of those targets, and their number.
    """
    policy: Any = cache.policy
    width, fed = policy.most_drafts + 1, np.zeros(len(counts), np.int32)
    drafts = np.full_like(fed, width - 1) if policy.checks_drafts else division.drafts
    while (sizes := np.clip(counts - 1 - fed, 0, drafts + 1).astype(np.int32)).any():
        places = np.minimum(fed[:, None] + np.arange(width), targets.shape[1] - 1)
        tokens = np.take_along_axis(targets, places, axis=1).astype(np.int32)
        if not policy.checks_drafts:
            drafted = np.minimum(sizes, drafts)
            real = np.arange(drafts.max()) < drafted[:, None]
            small = small_cache(model, cache, division)
            yield steps(model, small, tokens[:, : drafts.max()], real)[0], fed + 1, drafted
            if not (sizes > drafts).any():
                return
        check = Check(model, cache, tokens, sizes)
        if policy.checks_drafts:
            yield check.outputs, fed + 1, sizes
        else:
            yield _at(check.outputs, drafts[:, None]), fed + drafts + 1, 1 * (sizes > drafts)
        cache, fed = check.keep(sizes), fed + sizes
