"""Has a model write text of many kinds, to train or calibrate on when there is no corpus."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvlab.checkpoints.models import with_plain_sampling
from kvlab.inference.generation import generate
from kvlab.inference.prompts import encode
from kvlab.io.array_files import read_part, store_once
from kvlab.model.decoder import Decoder
from kvlab.report.progress import progress_bar

_BATCH_SIZE, _TEMPERATURE = 32, 0.9
_PASSAGES_PER_OPENING = 2


class Opening(NamedTuple):
    """The start of a passage. A request goes through the chat template, if the model has one."""

    text: str
    is_request: bool = False


_PROSE = (
    "Chapter 1\n\nIt was late in the autumn when",
    "LONDON (March 3) - Officials said on Tuesday that",
    "Friends and colleagues, we meet tonight at a time when",
    "History\n\nThe town was founded in",
    "Abstract\n\nWe study the effect of",
    '"I never said that," she answered. "What I told',
    "Section 4. Duties of the parties.\n(a) The",
    "To the editor:\n\nI have read with some concern the",
)
_CODE = (
    'import os\nimport re\nimport sys\n\n\nclass Parser:\n    """',
    "def merge_records(left, right, key=None):\n",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstruct node {\n",
    "import numpy as np\n\n\ndef ",
    "export async function loadUser(id) {\n",
    "import logging\n\n\nclass Connection:\n    def __init__(self, host, port",
)
_MATHS = (
    "Problem: A farmer has 36 hens, and sells",
    "Theorem 2. Let $f$ be a continuous function on $[a, b]$.",
    "Exercise 1. A train covers 240 km in 3 hours. What is its speed?\nSolution: 240 / 3 =",
    "Example. Solve $3x^2 - 14x + 8 = 0$.\n\nStep 1:",
)
_RECORDS = (
    '[\n  {"id": 48213, "name": "Ines Varga", "phone": "555-0172"},\n  {"id":',
    "date,station,reading\n2019-04-02,Kelso,7731\n2019-04-03,",
    "Staff directory\nOmar Reyes: extension 4417\nLena Fuchs: extension 9052\n",
    "Order 730418 went to Bergen. Order 295561 went to Quito. Order",
    "2021-06-11 08:14:52 INFO request 9f3c71ab took 412 ms\n2021-06-11",
    "Inventory notes. The serial number of the pump is 60938274. The",
)
_REQUESTS = (
    "Write a long story about a lighthouse keeper and her two neighbours.",
    "Explain in detail how a parliament passes a budget.",
    "Write a Python class that caches the results of slow queries, with tests.",
    "Tom buys 14 pens at $3 each and 5 books at $12 each. He pays with $150. How much is left?",
    "A tank holds 960 litres, and loses 15% a day. How much is left after 3 days? Show each step.",
    "Invent ten customers, each with a name, a town and an account number.",
    "Écris une lettre à un ami pour lui raconter ton voyage.",
    "Give me a recipe for lentil soup, with quantities, and then a shopping list.",
)

_KINDS = [
    [Opening(text, texts is _REQUESTS) for text in texts]
    for texts in (_PROSE, _CODE, _MATHS, _RECORDS, _REQUESTS)
]
# Two of each kind in turn, so that a short sample has every kind and neighbours are alike.
OPENINGS = tuple(
    opening
    for first in range(0, max(map(len, _KINDS)), 2)
    for kind in _KINDS
    for opening in kind[first : first + 2]
)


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
