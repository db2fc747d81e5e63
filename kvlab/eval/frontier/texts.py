"""Chooses the windows that all points are scored on, and the flags that reproduce them."""

import bisect
import collections
import filecmp
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvlab.configs.sections import DataConfig
from kvlab.data.mixed_text import mixed_sources
from kvlab.data.sources import Locations, Source, as_locations, find_source
from kvlab.data.tokenizers import Tokenizer
from kvlab.data.windows import BETWEEN_DOCUMENTS, full_windows
from kvlab.errors import KvlabError
from kvlab.io import files

_MAX_CHARACTERS_PER_TOKEN = 32
_PASSAGES, _PASSAGE_LENGTH = 32, 200  # of the scored text, to look for in the calibration text
_MAX_SEARCHED_CHARACTERS = 10**8  # a whole corpus may take hours to read


@dataclass(frozen=True)
class ScoredText:
    """The windows to score, which are all full, so that a point's ratio holds for each."""

    sources: list[Source]
    max_tokens: int
    windows: list[np.ndarray]
    kinds: list[str]  # of each window
    flags: list[str]  # that give `eval perplexity` these windows
    excerpts: dict[Path, list[str]]  # the files that the flags name, if they are not the user's

    def write_excerpts(self) -> None:
        for path, texts in self.excerpts.items():
            files.write_log(path, ({"text": text} for text in texts))


def find_sources(data: Locations | None, config: DataConfig) -> dict[str, Source]:
    """Returns each kind of text by its name. Each location is one kind."""
    if data is None:
        return mixed_sources()
    sources = {str(x): find_source(x, config) for x in as_locations(data)}
    for source in sources.values():
        source.check()
    stems = [Path(name).stem or name for name in sources]
    names = stems if len(set(stems)) == len(stems) else sources
    return dict(zip(names, sources.values(), strict=True))


def check_held_out(sources: Mapping[str, Source], calibration: Source) -> None:
    """Refuses a calibration file that is also scored, or is a copy of one."""
    calibration.check()
    by_size = collections.defaultdict(list)
    # A TFDS dataset is scored on its test split, and calibrates on its training split.
    shareable = (x for x in sources.values() if not x.name.startswith("tfds:"))
    for path in (x for source in shareable for x in source.files):
        by_size[path.stat().st_size].append(path)
    alike = ((x, y) for x in calibration.files for y in by_size[x.stat().st_size])
    if shared := [x for x, y in alike if x.stat().st_size and filecmp.cmp(x, y, shallow=False)]:
        raise KvlabError(
            f"The text of {shared[0]} is in both --data and --calibration-data, so methods would "
            "be fitted to the text that scores them. Leave it out of one."
        )


def check_unseen(text: ScoredText, tokenizer: Tokenizer, calibration: Source) -> None:
    """Refuses calibration text that holds the scored passages. A few may be boilerplate."""
    windows = text.windows[:: math.ceil(len(text.windows) / _PASSAGES)]
    paragraphs = (max(tokenizer.decode(x.tolist()).split("\n\n"), key=len) for x in windows)
    # Without its ends, where a window may have cut a character.
    passages = {x[-_PASSAGE_LENGTH:-4][4:] for x in paragraphs if len(x) > _PASSAGE_LENGTH // 4}
    shared, recent, searched = set[str](), "", 0
    for piece in itertools.chain.from_iterable(calibration.documents()):
        recent = recent[-_PASSAGE_LENGTH:] + piece
        shared |= {x for x in passages if x in recent}
        if len(shared) > len(passages) // 5:
            raise KvlabError(
                f"Passages such as {min(shared)!r:.80} are in both --data and --calibration-data, "
                "so methods would be fitted to the text that scores them. Leave them out of one."
            )
        if (searched := searched + len(piece)) > _MAX_SEARCHED_CHARACTERS:
            return


def hash_of_start(source: Source) -> str:
    """Returns a hash of the files' sizes and the text's start, without reading a whole corpus."""
    pieces = itertools.chain.from_iterable(source.documents())
    start = "".join(itertools.islice(itertools.chain.from_iterable(pieces), 1 << 20))
    return files.digest([start, [path.stat().st_size for path in source.files]], 16)


def hash_of_windows(windows: Iterable[np.ndarray]) -> str:
    return files.digest([x.tolist() for x in windows], 16)


def read_text(
    sources: Mapping[str, Source], tokenizer: Tokenizer, context: int, max_tokens: int, out: Path
) -> ScoredText:
    """Reads one source from its start, or an equal part of each of several."""
    excerpts: dict[Path, list[str]] = {}
    if len(sources) == 1:
        ((kind, source),), tokens = sources.items(), max(max_tokens, context)
        by_kind = {kind: list(full_windows(tokenizer, source.documents(), context, tokens))}
        flags = ["--data", source.name, "--max-tokens", str(tokens)]
    else:
        by_kind, flags = {}, []
        count = max(math.ceil((max_tokens / len(sources) - context // 16) / context), 1)
        for number, (kind, source) in enumerate(sources.items(), start=1):
            path = out / "text" / f"{number}.jsonl"
            excerpts[path] = _excerpts(source, tokenizer, context, count)
            documents = ([x] for x in excerpts[path])
            by_kind[kind] = list(full_windows(tokenizer, documents, context, None))
            flags += ["--data", str(path)]
    if short := [kind for kind, windows in by_kind.items() if not windows]:
        raise KvlabError(
            f"{sources[short[0]].name} fills no window of {context:,} tokens, and a shorter one "
            "would flatter eviction. Add text, or lower --context."
        )
    return ScoredText(
        list(sources.values()),
        max_tokens,
        [x for windows in by_kind.values() for x in windows],
        [kind for kind, windows in by_kind.items() for _ in windows],
        [*flags, "--context", str(context), "--only-full-windows"],
        excerpts,
    )


def _excerpts(source: Source, tokenizer: Tokenizer, context: int, count: int) -> list[str]:
    """Returns the text of up to `count` windows: the first of each document, then the next ones.

    A document that fills no window is joined to the next.
    """
    texts, short, limit = [], "", _MAX_CHARACTERS_PER_TOKEN * (count + 1) * context
    for document in source.documents():
        text = short + "".join(itertools.islice(itertools.chain.from_iterable(document), limit))
        short = "" if _one_window(text, tokenizer, context) else text + BETWEEN_DOCUMENTS
        texts += [] if short else [text]
        if len(texts) == count:
            break
    windows: list[str] = []
    for text in texts:  # grows as it is read
        if len(windows) < count and (window := _one_window(text, tokenizer, context)):
            texts.append(text[len(window) :])
            windows += [window] if window.strip() else []
    return windows


def _one_window(text: str, tokenizer: Tokenizer, size: int) -> str:
    """Returns a start of the text that just fills `size` tokens, or "" if all of it does not."""

    def tokens(end: int) -> int:
        return len(tokenizer.encode(text[:end]))

    high = min(len(text), _MAX_CHARACTERS_PER_TOKEN * size)
    while tokens(high) < size:
        if high >= len(text):
            return ""
        high *= 2
    end = bisect.bisect_right(range(1, high + 1), size, key=tokens)
    return text[: end + (tokens(end) < size)]  # one character can be several tokens
