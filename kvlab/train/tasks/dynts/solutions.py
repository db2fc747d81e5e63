"""Takes DynTS's training traces from the worked solutions that a file of problems holds."""

from collections.abc import Sequence

from kvlab.data import sums
from kvlab.data.thinking import END_OF_THINKING
from kvlab.errors import KvlabError
from kvlab.io.text_files import is_unicode
from kvlab.problems.reading import ProblemSet

_USUAL_MARKERS = (END_OF_THINKING, "####", "\\boxed")


def solutions_in(problems: ProblemSet) -> list[str]:
    """Returns each problem's worked solution, which is empty where its row has none."""
    solutions = [problem.solution for problem in problems.problems]
    if problems.source in sums.NAMES:
        raise KvlabError(
            f"{problems.source} holds no solutions: the model writes them. Leave out --solutions."
        )
    if not any(solutions):
        raise KvlabError(
            f"{problems.source} has no worked solution in its {len(solutions)} rows read. Put each "
            "in a field named `solution`, or before #### in `answer`, or leave out --solutions."
        )
    if not all(map(is_unicode, solutions)):
        raise KvlabError(f"A solution in {problems.source} is not valid Unicode. Save it as UTF-8.")
    return solutions


def marker_in(solutions: Sequence[str], asked: str | None) -> str:
    """Returns the answer marker: the one asked for, or else the usual one that most solutions hold.

    Training needs two solutions with working before the marker, so fewer are refused.
    """

    def count(marker: str) -> int:
        return sum(text.find(marker) > 0 for text in solutions)

    commonest = max(_USUAL_MARKERS, key=count)
    if count(marker := asked or commonest) >= 2:
        return marker
    remedy = "Name the text that starts their final answers with --answer-marker, or give more."
    if count(commonest) >= 2:
        remedy = f"Leave out --answer-marker to use {commonest}, which {count(commonest)} have."
    raise KvlabError(
        f"Training needs two solutions with working before {asked or ' or '.join(_USUAL_MARKERS)}, "
        f"and found {count(marker)} among {sum(map(bool, solutions))}. {remedy}"
    )
