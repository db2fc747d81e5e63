"""`pca`: principal component analysis of a model's attention heads, keys and values."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from kvlab.checkpoints.models import load, loaded
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_seed
from kvlab.data.sources import Locations, Source, find_source
from kvlab.data.windows import cut_windows
from kvlab.errors import KvlabError
from kvlab.eval.diversity import ModelAnalysis, analyse_heads, spectrum
from kvlab.eval.pca_report import diversity_figure, spectra_figure, write_report
from kvlab.eval.windows import default_context, window_batches
from kvlab.io import files
from kvlab.kernels_pallas.products import einsum
from kvlab.model.cache_spec import softmax_layers
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike, mesh_of
from kvlab.parallel.sharding import batch_shards, follows_mesh
from kvlab.report import plots
from kvlab.report.progress import progress_bar
from kvlab.report.provenance import Provenance, name_of_model

FORMAT_VERSION = 1
Model = Decoder | str | Path


@dataclass(frozen=True)
class Analysis:
    """The result of `pca`: each model's spectra, and the folder that they were written to."""

    models: list[ModelAnalysis]
    out: Path | None

    def figures(self) -> dict[str, Figure]:
        """Returns the head-diversity figure and, if text was read, the key and value spectra."""
        measured = [x for x in self.models if x.layers[0].keys]
        spectra = {"spectra": spectra_figure(measured)} if measured else {}
        return {"diversity": diversity_figure(self.models)} | spectra

    def _repr_html_(self) -> str:
        return "".join(map(plots.img, self.figures().values()))


def pca(
    model: Model | Sequence[Model] | Mapping[str, Model],
    *,
    data: Locations | None = None,
    max_tokens: int = 8192,
    text_field: str = "text",
    encoding: str = "utf-8",
    seed: int = 0,
    dtype: str | None = None,
    out: str | Path | None = None,
    mesh: MeshLike | None = None,
    progress: bool = True,
) -> Analysis:
    """Measures head diversity, and the spectra of keys and values, in every softmax layer.

    Args:
        model: One model, a list, or a dict from display name to model. They load one at a time.
        data: Text for the spectra of keys and values. By default, Python's standard library.
        max_tokens: Tokens of `data` to read. With 0, or without a tokenizer, there are no spectra.
        seed: Initialises the untrained baseline.
        dtype: The dtype in which to load models that are given by name or path.
        out: A folder for pca.json, the table and the figures. None writes nothing. One that holds
            the analysis of another model or text is refused.
        Others: As for `perplexity`.
    """
    check_seed(seed)
    check_count("max_tokens", max_tokens, least=0)
    if not (named := _named(model)):
        raise KvlabError("There is no model to analyse. Give at least one --model.")
    reading = io.from_dict({"data": {"text_field": text_field, "encoding": encoding}})
    source = find_source(data, reading.data)
    folder = None if out is None else files.as_path(out)
    if folder and not (files.is_vacant(folder) or files.is_file(folder / "pca.json")):
        raise KvlabError(f"{folder} exists and holds no earlier PCA. Choose another --out.")
    if folder:
        files.check_writable(folder)
    analyses, origins, inputs = [], [], []
    for name, given in named:
        one = loaded(given, mesh) if isinstance(given, Decoder) else load(given, dtype, mesh=mesh)
        if not softmax_layers(one):
            raise KvlabError(f"{name} has no softmax layer, so no keys to analyse. Leave it out.")
        with progress_bar(f"{name}, heads", 1, progress) as show:
            show(0)
            analysis = analyse_heads(name, one, seed)
            show(1)
        windows = []
        if max_tokens and (one.tokenizer or data is not None):
            windows = _windows(name, one, source, max_tokens)
            analysis = _with_spectra(analysis, one, windows, progress)
        weights = one.fingerprint(), *one.rounding_settings().values()
        inputs.append(files.digest([*weights, seed, [x.tolist() for x in windows]], 16))
        analyses.append(analysis)
        origins.append(name_of_model(name, one.fingerprint()))
    result = Analysis(analyses, folder)
    if folder and hosts.is_first():
        _refuse_to_replace(folder / "pca.json", inputs)
        content = {"models": [dataclasses.asdict(x) for x in analyses], "inputs": inputs}
        files.write_versioned(folder / "pca.json", content, FORMAT_VERSION)
        settings = {"max_tokens": max_tokens, "seed": seed, "dtype": dtype}
        provenance = Provenance(", ".join(origins), source.name if max_tokens else "none", settings)
        write_report(folder, analyses, result.figures(), provenance)
    return result


def _refuse_to_replace(path: Path, inputs: list[str]) -> None:
    """Refuses unless each stored analysis is among the new ones, by the hash of its inputs."""
    stored = files.read_versioned(path, FORMAT_VERSION) if files.is_file(path) else {"inputs": []}
    if not set(stored.get("inputs", ["unrecorded"])) <= set(inputs):
        raise KvlabError(
            f"{path.parent} holds a PCA that may be of another model, text or seed. Choose "
            "another --out, or delete it."
        )


def _named(models: Any) -> list[tuple[str, Model]]:
    """Returns (display name, model) pairs for one model, a list or a dict."""
    if isinstance(models, Mapping):
        return [(str(name), model) for name, model in models.items()]
    listed = [models] if isinstance(models, Model) or not isinstance(models, Iterable) else models
    return [
        ("+".join(dict.fromkeys(x.config.layer_variants)) if isinstance(x, Decoder) else str(x), x)
        for x in listed
    ]


def _windows(name: str, model: Decoder, source: Source, max_tokens: int) -> list[np.ndarray]:
    tokenizer, context = model.require_tokenizer(), default_context(model)
    windows = [x for x in cut_windows(tokenizer, source.documents(), context, max_tokens) if len(x)]
    if (tokens := sum(map(len, windows))) < (least := 2 * model.config.width):
        raise KvlabError(
            f"The spectra of {name} need at least {least:,} tokens, and {tokens:,} were "
            f"read from {source.name}. Add text, raise --max-tokens, or set it to 0."
        )
    return windows


def _with_spectra(
    analysis: ModelAnalysis, model: Decoder, windows: list[np.ndarray], progress: bool
) -> ModelAnalysis:
    """Returns `analysis` with the spectra of each layer's keys and values on the text."""
    context, tokens, done = default_context(model), sum(map(len, windows)), 0
    total: Any = None
    with progress_bar(analysis.name, tokens, progress) as show:
        for rows, lengths in window_batches(windows, context, None, batch_shards(mesh_of(model))):
            model.check_inputs(rows)
            sums = _moments(model, rows, lengths)
            sums = jax.tree.map(lambda x: hosts.fetch(x).astype(float), sums)
            total = sums if total is None else jax.tree.map(np.add, total, sums)
            show(done := done + int(lengths.sum()))
    spectra = jax.tree.map(
        lambda x: spectrum(x[:-1, :-1] - np.outer(x[-1, :-1], x[-1, :-1]) / tokens), total
    )
    layers = [dataclasses.replace(layer, **spectra[layer.layer]) for layer in analysis.layers]
    return dataclasses.replace(analysis, layers=layers)


@jax.jit
@follows_mesh
def _moments(model: Decoder, rows: Array, lengths: Array) -> dict[int, dict[str, Array]]:
    """Returns each layer's sums of outer products of its keys, and of its values.

    A constant channel of 1 is appended, so that the last row holds the sums for the mean.
    """
    real, origin = jnp.arange(rows.shape[1]) < lengths[:, None], jnp.zeros(rows.shape, jnp.int32)
    inputs = model.hidden_states(rows, real.astype(jnp.int32), taps=["inputs"]).taps["inputs"]

    def moments(heads: Array) -> Array:
        x = jnp.concatenate([heads.reshape(*rows.shape, -1), real[..., None]], axis=-1)
        return einsum("bti,btj->ij", x * real[..., None], x, jnp.float32)

    sums = {}
    for index, layer in softmax_layers(model).items():
        keys, values = layer.expand(layer.compress(inputs[index], origin), origin)
        sums[index] = {"keys": moments(keys), "values": moments(values)}
    return sums
