"""Rewrites GSM8K's worked solutions as training data for DynTS's predictor and a learned scorer."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from kvlab.data.tokenizers import Tokenizer
from kvlab.io.records import read_rows
from kvlab.problems.prompt_fields import fill_template


def solutions(
    path: Path, skipped: int, template: str, tokenizer: Tokenizer, lengths: range
) -> Iterator[dict[str, str]]:
    """Yields the rows after the first `skipped` whose prompt and solution have one of `lengths`.

    A solution loses its calculator notes and gets a boxed answer, as a model would write it.
    """
    for _, row in itertools.islice(read_rows(path, ["question"]), skipped, None):
        working, _, answer = re.sub("<<.*?>>", "", row["answer"]).rpartition("#### ")
        solution = f"{working}The answer is $\\boxed{{{answer}}}$."
        prompt = fill_template(template, row)
        if len(tokenizer.encode(prompt)) + len(tokenizer.encode(solution)) in lengths:
            row |= {"solution": solution, "answer": answer}
            yield row | {"text": prompt + solution}
