"""Files of problems with known answers, and the graders of responses to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Problem:
    """A prompt and its gold answer.

    Saved answers are named by a digest of the repr, so new fields must stay out of it.
    """

    prompt: str
    gold: str | None  # None where the file has no answer
    options: int = 0  # how many, if the answer is an option's letter
    option_texts: Sequence[str] = field(default=(), repr=False, compare=False)
    references: Sequence[str] = field(default=(), repr=False, compare=False)  # a gold's items
    any_reference: bool = field(default=False, repr=False, compare=False)  # one reference suffices
    answer_prefix: str = field(default="", repr=False, compare=False)  # the end of `prompt`
    # In RULER and LongBench, a response without a stated answer need only contain the references.
    is_retrieval: bool = field(default=False, repr=False, compare=False)
    solution: str = field(default="", repr=False, compare=False)  # the file's own worked one
