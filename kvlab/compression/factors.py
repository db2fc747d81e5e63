"""Factorises each KV head g's projection as basis_g (shared + up_g down_g).

The basis is not cached, because the model absorbs it: a change of basis in a head's keys is undone
in its queries, and one in its values is undone in the output projection. Without it the fit is
poor. RoPE restricts the basis to one rotation and scale per pair of channels. QK-norm fixes the
keys' basis to the identity, and an output gate fixes the values'.
"""

from dataclasses import dataclass, replace

import numpy as np

from kvlab.compression.calibration import Statistics, roots
from kvlab.compression.source import LayerWeights, linear_arrays
from kvlab.io.array_files import Arrays

_ROUNDS = 60
ROUGH_ROUNDS = 10  # for a fit that only estimates what a rank is worth
_COVERED_WEIGHT = 0.003  # the weight, in the shared fit, of directions that a residual covers
# A lower bound on each head's coefficient of the shared part. It bounds the cached residuals' size.
_MIN_SHARED_SCALE = 0.2


@dataclass(frozen=True)
class GroupFactors:
    """A key or value projection as a shared part and a low-rank residual per KV head.

    The residuals' columns are sorted by importance, so truncating them keeps a good fit.
    """

    basis: np.ndarray  # [group, head_dim, head_dim]
    shared: np.ndarray  # [head_dim, width + 1]
    up: np.ndarray  # [group, head_dim, rank]
    down: np.ndarray  # [group, rank, width + 1]
    gains: np.ndarray  # [rank]: twice the nats that each column saves

    def first(self, rank: int) -> "GroupFactors":
        """Returns the factors with the residuals truncated to `rank`."""
        return replace(self, up=self.up[..., :rank], down=self.down[:, :rank])

    @property
    def projection(self) -> np.ndarray:
        """The full projection that the factors reconstruct, as [group, head_dim, width + 1]."""
        return self.basis @ (self.shared + self.up @ self.down)


def fit_factors(
    layer: LayerWeights,
    statistics: Statistics,
    side: str,
    rank: int,
    groups: slice = slice(None),
    rounds: int = _ROUNDS,
) -> GroupFactors:
    """Factorises a layer's "key" or "value" projection, to minimise the estimated KL divergence.

    The shared part is optimised for residuals of `rank`, but all residual columns are returned.
    """
    config = layer.config
    fixed = config.qk_norm if side == "key" else config.output_gate
    rotated = config.rope.rotated(config.head_dim) if config.rope and side == "key" else 0
    constant = "fitted" if "qkv" in config.biases else "absent"
    whiten, restore = statistics.whitening(constant if fixed or rotated else "free")
    weights = getattr(layer, side)[groups] @ whiten
    root, inverse_root = roots(statistics.metrics[side][groups])
    if fixed or rotated or config.head_dim > config.width:
        basis, shared = _align_pairs(weights, root, rank, None if fixed else rotated, rounds)
    else:
        basis, shared = _align_freely(root @ weights, rank, rounds)
        basis = inverse_root @ basis
    _, values, down = np.linalg.svd(root @ (weights - basis @ shared), full_matrices=False)
    up = (np.linalg.solve(basis, weights) - shared) @ down.mT
    missing = ((0, 0), (0, config.head_dim - down.shape[1]), (0, 0))  # if heads are wider than x
    up, down = np.pad(up.mT, missing).mT, np.pad(down, missing)
    gains = np.pad(np.sum(values**2, axis=0), missing[1])
    # The cached factors have unit variance. Rescale them to match the original's.
    original, fitted = (np.mean(np.sum(x**2, axis=-1)) for x in (weights, shared))
    size = 1.0 if fixed else np.sqrt(original / fitted + 1e-30)
    return GroupFactors(basis / size, size * shared @ restore, size * up, down @ restore, gains)


def absorbing_arrays(
    layer: LayerWeights,
    statistics: Statistics,
    key_basis: np.ndarray,
    value_basis: np.ndarray,
    values: np.ndarray,
) -> Arrays:
    """Returns query and output weights that absorb the bases. `values` is the fitted projection."""
    constant = (layer.value - values) @ statistics.mean
    output = value_basis.mT[:, None] @ layer.output
    return linear_arrays("query", key_basis.mT[:, None] @ layer.query) | {
        "output.kernel": output.reshape(-1, layer.config.width),
        "output.bias": layer.output_bias
        + np.einsum("gv,ghvw->w", constant, layer.output) * (not layer.config.output_gate),
    }


def _uncovered(squares: np.ndarray, rank: int) -> np.ndarray:
    """Returns a metric that nearly ignores the error that a residual of `rank` can correct.

    `squares` is error @ error^T, and the residual corrects its top `rank` eigenvectors.
    """
    covered = np.linalg.eigh(squares)[1][..., squares.shape[1] - rank :]
    return np.eye(squares.shape[1]) - (1 - _COVERED_WEIGHT) * covered @ covered.mT


def _align_freely(targets: np.ndarray, rank: int, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns unconstrained bases and the shared part.

    It alternates between fitting the residuals and a step of subspace iteration for the shared
    part.
    """
    size, width = targets.shape[1:]
    stacked, squares = targets.reshape(-1, width), targets @ targets.mT
    shared = np.linalg.eigh(stacked.T @ stacked)[1][:, -size:].T
    for _ in range(rounds if rank else 0):
        used = (stacked @ shared.T).reshape(-1, size, size)
        used = _uncovered(squares - used @ used.mT, rank) @ used
        shared = np.linalg.qr(stacked.T @ used.reshape(-1, size))[0].T
    outputs, scales, inputs = np.linalg.svd(targets, full_matrices=False)
    left, cosines, right = np.linalg.svd(inputs @ shared.T)
    scales = np.maximum(scales, 1e-6 * scales.max() + 1e-30)
    used = (left * np.maximum(cosines, _MIN_SHARED_SCALE)[:, None]) @ right
    return (outputs * scales[:, None]) @ used, shared


def _align_pairs(
    weights: np.ndarray, root: np.ndarray, rank: int, rotated: int | None, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns bases that commute with RoPE, and the shared part, by alternating least squares.

    With `rotated` None, every basis stays the identity.
    """
    groups, size, _ = weights.shape
    basis, metric = np.tile(np.eye(size), (groups, 1, 1)), root @ root
    for number in range(rounds + 1):
        weighted = basis.mT @ metric
        shared = np.linalg.solve((weighted @ basis).sum(axis=0), (weighted @ weights).sum(axis=0))
        if number == rounds:
            break
        if number >= min(rounds // 3, 6):  # unaligned heads would mislead the residuals
            errors = root @ (weights - basis @ shared)
            metric = root @ _uncovered(errors @ errors.mT, rank) @ root
        if rotated is not None:
            basis = _best_rotations(weights, shared, metric, rotated)
    return basis, shared


def _best_rotations(
    weights: np.ndarray, shared: np.ndarray, metric: np.ndarray, rotated: int
) -> np.ndarray:
    """Returns each KV head's basis, as the least-squares fit of basis @ shared to `weights`.

    A basis must commute with RoPE. It may therefore only rotate and scale each pair of the first
    `rotated` channels, and only scale each of the other channels.
    """
    size, half = len(shared), rotated // 2
    turn = np.zeros((size, size))
    turn[half:rotated, :half], turn[:half, half:rotated] = np.eye(half), -np.eye(half)
    number = np.r_[:half, :half, half : size - half]  # the index of each channel's scale
    ties = np.kron(np.eye(2), np.eye(size - half)[number])
    terms = np.vstack([shared, turn @ shared])
    normal = ties.T @ (np.tile(metric, (2, 2)) * (terms @ terms.T)) @ ties
    known = np.sum(np.tile(metric @ weights, (2, 1)) * terms, axis=-1) @ ties
    ridge = (1e-12 * normal.max() + 1e-60) * np.eye(ties.shape[1])
    real, imaginary = np.split(np.linalg.solve(normal + ridge, known[..., None])[..., 0], 2, axis=1)
    lengths, phases = np.hypot(real, imaginary), np.arctan2(imaginary, real)
    rms = np.sqrt(np.mean(lengths**2, axis=0)) + 1e-30
    lengths = np.maximum(lengths / rms, _MIN_SHARED_SCALE)
    real, imaginary = ((lengths * f(phases))[:, number, None] for f in (np.cos, np.sin))
    return real * np.eye(size) + imaginary * turn
