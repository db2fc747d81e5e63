"""ExpertFlow's token scheduler, which regroups two batches so each needs few distinct experts."""

import numpy as np

_ROUNDS = 10


def batches(
    probabilities: np.ndarray | None, real: np.ndarray, batch_size: int | None
) -> list[np.ndarray]:
    """Splits the mask `real` [row, time] into one mask per pass, grouping rows by their experts.

    `probabilities` [row, time, layer, expert] is the routing forecast.
    """
    rows = np.flatnonzero(real.any(axis=1))
    if probabilities is None or batch_size is None or len(rows) <= batch_size:
        return [real]
    needs = 1 - np.prod(1 - probabilities * real[..., None, None], axis=1, dtype=float)
    first = np.isin(np.arange(len(real)), rows[halve(needs[rows].reshape(len(rows), -1))])
    return [real & first[:, None], real & ~first[:, None]]


def halve(needs: np.ndarray) -> np.ndarray:
    """Returns one of two equal clusters of rows, by k-means started from the principal axis."""
    centred = needs - needs.mean(axis=0)
    projection = np.linalg.eigh(centred @ centred.T)[1][:, -1]
    projection *= np.sign(
        projection[np.abs(projection).argmax()]
    )  # an eigenvector's sign is arbitrary
    for _ in range(_ROUNDS):
        first, second = np.array_split(np.argsort(projection, stable=True), 2)
        projection = centred @ (centred[second].mean(axis=0) - centred[first].mean(axis=0))
    return first
