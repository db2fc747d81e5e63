"""DynTS's labels: how much attention a trace's answer pays to each of its thinking tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kvlab.errors import KvlabError
from kvlab.inference.prompts import bucket
from kvlab.io import files
from kvlab.io.array_files import read_part, store_once
from kvlab.model.decoder import Decoder
from kvlab.parallel import hosts
from kvlab.report.progress import progress_bar

_HELD_OUT_EVERY = 10  # problems


class LabelledTrace(NamedTuple):
    """The tokens of a reasoning trace, and the span of them that is thinking."""

    tokens: np.ndarray
    thinking: slice  # the answer is all that follows it
    with_prompt: bool = False  # whether the tokens before the thinking are labelled too

    @property
    def labelled(self) -> slice:
        return slice(0, self.thinking.stop) if self.with_prompt else self.thinking

    def file_name(self) -> str:
        key = [self.tokens.tolist(), str(self.thinking)] + ["prompt"] * self.with_prompt
        return f"{files.digest(key, length=20)}.safetensors"


def label(model: Decoder, trace: LabelledTrace) -> dict[str, np.ndarray]:
    """Returns each labelled token's final hidden state and its importance.

    Importance is log(1 + the attention that the token gets from the answer / its mean over the
    thinking). The ratio does not depend on the model's depth or the trace's length, and the
    logarithm keeps a few huge values from dominating the loss.
    """
    length = len(trace.tokens)
    index = np.arange(min(bucket(length), max(length, model.config.position_limit)))[None]
    tokens, real = np.pad(trace.tokens, (0, index.size - length))[None], index < length
    found = _hidden_and_mass(model, tokens, real, index >= trace.thinking.stop)
    hidden, mass = (hosts.fetch(x)[0] for x in found)
    importance = np.log1p(mass[trace.labelled] / max(mass[trace.thinking].mean(), 1e-30))
    return {"hidden": hidden[trace.labelled], "importance": importance}


@jax.jit
def _hidden_and_mass(
    model: Decoder, tokens: Array, real: Array, is_answer: Array
) -> tuple[Float[Array, "batch time width"], Float[Array, "batch time"]]:
    hidden, _, taps = model.hidden_states(
        tokens,
        real.astype(jnp.int32),
        cache=model.init_cache(*tokens.shape),
        cache_is_empty=True,
        taps=["mass"],
        mass_weights=is_answer,
    )
    return hidden, jnp.stack([mass.sum(axis=1) for mass in taps["mass"].values()]).sum(axis=0)


class Labelled(NamedTuple):
    """One trace's labels, kept on local disk because all traces may not fit in memory."""

    path: Path
    length: int

    @classmethod
    def make(cls, model: Decoder, trace: LabelledTrace, path: Path) -> "Labelled":
        """Labels the trace and saves it at `path`, unless an intact file is already there."""
        stored = store_once(path, lambda: label(model, trace))
        return cls(stored, trace.labelled.stop - trace.labelled.start)

    def read(self, start: int = 0, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the hidden states and importances of `count` tokens from `start`, or of all."""
        part = slice(start, min(start + (count or self.length), self.length))
        arrays = read_part(self.path, part)
        return arrays["hidden"].astype(np.float32), arrays["importance"]


def label_all(
    model: Decoder, traces: list[list[LabelledTrace]], folder: Path, progress: bool
) -> tuple[list[Labelled], list[Labelled]]:
    """Labels every trace, and returns the training set and the held-out set."""
    train: list[Labelled] = []
    held_out: list[Labelled] = []
    with progress_bar("Labelling", len(traces), progress) as show:
        for number, of_one_problem in enumerate(traces):
            for trace in of_one_problem:
                labelled = Labelled.make(model, trace, folder / trace.file_name())
                (train if number % _HELD_OUT_EVERY else held_out).append(labelled)
            show(number + 1)
    return train, held_out


def refuse_other_traces(labels: Path, traces: Sequence[LabelledTrace]) -> None:
    """Refuses to replace a predictor that learnt from any trace that is not among these."""
    stored = {x.name for x in files.entries(labels) if x.suffix == ".safetensors"}
    either_way = (x._replace(with_prompt=y) for x in traces for y in (False, True))
    if stored - {trace.file_name() for trace in either_way}:
        raise KvlabError(
            f"{labels.parent} holds a run on other traces. Choose another --out, or repeat its "
            "--responses or --solutions and its --answer-marker, with no lower --limit."
        )
