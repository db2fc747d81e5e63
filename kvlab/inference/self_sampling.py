"""Has a model write text of many kinds, to train or calibrate on when there is no corpus."""

from functools import partial
from pathlib import Path

import numpy as np

from kvlab.checkpoints.models import with_plain_sampling
from kvlab.inference.generation import generate
from kvlab.inference.openings import OPENINGS
from kvlab.inference.prompts import encode
from kvlab.io.stored_arrays import read_part, store_once
from kvlab.model.decoder import Decoder
from kvlab.report.progress import progress_bar

_BATCH_SIZE, _TEMPERATURE = 32, 0.9
_PASSAGES_PER_OPENING = 2


def sample_passages(
    model: Decoder,
    count: int,
    length: int,
    *,
    seed: int = 0,
    folder: Path | None = None,
    progress: bool = False,
) -> np.ndarray:
    """Returns the token ids [count, length] of prose, code, maths, records and chat.

    Each passage is a short opening and the model's continuation. Every four are of one kind, so a
    reshape joins them into longer rows, which is much cheaper than sampling long rows.

    Args:
        folder: Saves each batch of passages here, and reuses those that it finds. It must belong
            to this model.
    """
    model.check_length(length)
    model, batches = with_plain_sampling(model), []
    with progress_bar("Sampling text", count, progress) as show:
        show(0)
        for first in range(0, count, _BATCH_SIZE):
            numbers = range(first, min(first + _BATCH_SIZE, count))
            sample = partial(_sample, model, numbers, length, seed)
            name = f"{seed}-{length}-{numbers.start}-{numbers.stop}.safetensors"
            arrays = read_part(store_once(folder / name, sample)) if folder else sample()
            batches.append(arrays["tokens"])
            show(numbers.stop)
    return np.concatenate(batches)


def _sample(model: Decoder, numbers: range, length: int, seed: int) -> dict[str, np.ndarray]:
    openings = [OPENINGS[n // _PASSAGES_PER_OPENING % len(OPENINGS)] for n in numbers]
    prompts = [encode(model, x.text, raw=not x.is_request)[: length // 2] for x in openings]
    outputs = generate(
        model,
        prompts,
        max_new_tokens=[length - len(prompt) for prompt in prompts],
        temperature=_TEMPERATURE,
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        ignore_eos=True,
        extrapolate=True,  # the caller has chosen the length
        seed=seed,
        streams=numbers,
    ).outputs
    passages = [[*prompt, *x.tokens] for prompt, x in zip(prompts, outputs, strict=True)]
    return {"tokens": np.array(passages, np.int32)}
