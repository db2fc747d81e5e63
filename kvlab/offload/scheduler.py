"""ExpertFlow's token scheduler: two batches become two halves that need few distinct experts."""

import numpy as np

_ROUNDS = 10


def batches(
    chances: np.ndarray | None, real: np.ndarray, batch_size: int | None
) -> list[np.ndarray]:
    """Masks like `real` [row, time]. `chances` is [row, time, layer, expert]."""
    rows = np.flatnonzero(real.any(axis=1))
    if chances is None or batch_size is None or len(rows) <= batch_size:
        return [real]
    needs = 1 - np.prod(1 - chances * real[..., None, None], axis=1, dtype=float)
    first = np.isin(np.arange(len(real)), rows[halve(needs[rows].reshape(len(rows), -1))])
    return [real & first[:, None], real & ~first[:, None]]


def halve(needs: np.ndarray) -> np.ndarray:
    """The rows of one half, by K-means with two equal clusters, from the first principal axis."""
    centred = needs - needs.mean(axis=0)
    leaning = np.linalg.eigh(centred @ centred.T)[1][:, -1]
    leaning *= np.sign(leaning[np.abs(leaning).argmax()])  # an eigenvector's sign is arbitrary
    for _ in range(_ROUNDS):
        first, second = np.array_split(np.argsort(leaning, stable=True), 2)
        leaning = centred @ (centred[second].mean(axis=0) - centred[first].mean(axis=0))
    return first
