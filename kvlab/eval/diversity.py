"""Measures how much a layer's attention heads differ from each other (arXiv 2601.11471).

Each head is represented by its bilinear form W_Q W_K^T. Principal component analysis (PCA) of these
forms gives the effective number of distinct heads.

Each form is scaled to unit norm, RoPE is left out, and a normalisation layer counts as its learned
gain.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from kvlab.attention import SoftmaxAttention
from kvlab.kernels_pallas.products import einsum
from kvlab.model.cache_spec import softmax_layers
from kvlab.model.decoder import Decoder
from kvlab.parallel.hosts import fetch

HEADINGS = ("Layer", "Effective heads", "Untrained", "Heads for 90%", "Keys", "Values")
_ROUNDING = 1e-6  # float32 rounding error: a smaller relative variance counts as zero


@dataclass(frozen=True)
class Spectrum:
    """A summary of how variance is distributed over principal components."""

    cumulative_variance: list[float]  # the share that the first 1, 2, ... components explain
    effective_rank: float  # the exponential of the shares' entropy; 0 if nothing varies
    components_90: int  # the number of components that explain 90% of the variance


@dataclass(frozen=True, kw_only=True)
class LayerAnalysis(Spectrum):
    """The spectra of one layer's heads, keys and values.

    The inherited fields describe the mean-centred heads, whose effective rank is at most the number
    of heads minus one.
    """

    layer: int
    uncentred: Spectrum
    at_init: Spectrum  # of the centred heads with freshly initialised weights
    keys: Spectrum | None = None  # on text, over all KV heads' channels, before RoPE
    values: Spectrum | None = None

    def row(self) -> tuple[str, ...]:
        """Returns the formatted table row, in the order of `HEADINGS`."""
        ranks = (f"{x.effective_rank:.2f}" for x in (self, self.at_init))
        counts = (
            f"{x.components_90} of {len(x.cumulative_variance)}" if x else ""
            for x in (self.keys, self.values)
        )
        return str(self.layer), *ranks, str(self.components_90), *counts


@dataclass(frozen=True)
class ModelAnalysis:
    """The spectra of every softmax attention layer of one model."""

    name: str
    attention: str  # the variant of its first softmax layer
    layers: list[LayerAnalysis]  # without linear attention layers


def spectrum(covariance: np.ndarray, scale: float | None = None) -> Spectrum:
    """Returns the spectrum of a covariance matrix.

    Eigenvalues that are negligible relative to `scale`, by default their mean, count as zero.
    """
    variances = np.linalg.eigvalsh(covariance)[::-1]
    variances[variances <= _ROUNDING * (scale or abs(variances.mean()))] = 0
    if not variances.any():
        return Spectrum([1.0] * len(variances), effective_rank=0.0, components_90=0)
    shares = variances[variances > 0] / variances.sum()
    running = np.cumsum(variances) / np.cumsum(variances)[-1]
    return Spectrum(
        cumulative_variance=running.tolist(),
        effective_rank=float(np.exp(-np.sum(shares * np.log(shares)))),
        components_90=int(np.sum(running < 0.9 - 1e-9)) + 1,
    )


def analyse_heads(name: str, model: Decoder, seed: int = 0) -> ModelAnalysis:
    """Returns each softmax layer's head diversity, beside that of an untrained layer."""
    layers, baselines = [], {}
    for index, layer in softmax_layers(model).items():
        cosines = _cosines(layer)
        # Layers of the same shapes share a baseline. Initialising a large layer takes seconds.
        kind = (type(layer), *(x.shape for x in jax.tree.leaves(layer)))
        if kind not in baselines:
            baselines[kind] = _centred(_cosines(type(layer)(layer.config, nnx.Rngs(seed))))
        centred, uncentred, at_init = vars(_centred(cosines)), spectrum(cosines, 1), baselines[kind]
        layers.append(LayerAnalysis(**centred, layer=index, uncentred=uncentred, at_init=at_init))
    variant = model.config.layer_variants[layers[0].layer] if layers else ""
    return ModelAnalysis(name, variant, layers)


def _centred(cosines: np.ndarray) -> Spectrum:
    centring = np.eye(len(cosines)) - 1 / len(cosines)
    return spectrum(centring @ cosines @ centring, len(cosines))


def _cosines(layer: SoftmaxAttention) -> np.ndarray:
    """Returns the cosine similarity of each pair of heads' bilinear forms."""
    query, key, _ = layer.projections()
    key = jnp.repeat(key, query.shape[1] // key.shape[1], axis=1)
    products = fetch(_inner_products(query, key)).astype(np.float64)
    lengths = np.sqrt(np.maximum(np.diag(products), 1e-100))
    return products / np.outer(lengths, lengths)


@jax.jit
def _inner_products(query: Array, key: Array) -> Float[Array, "head head"]:
    """Returns the inner products of all pairs of heads' forms A = Q K^T, without building them.

    It uses <A_i, A_j> = sum((Q_i^T Q_j) * (K_i^T K_j)).
    """
    cross = functools.partial(einsum, "wa,whb->hab", dtype=jnp.float32)

    def row(head: Array) -> Array:
        return jnp.sum(cross(query[:, head], query) * cross(key[:, head], key), axis=(1, 2))

    return jax.lax.map(row, jnp.arange(query.shape[1]))
