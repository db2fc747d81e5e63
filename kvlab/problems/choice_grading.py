"""Finds the option that a response to a multiple-choice problem chooses."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from kvlab.problems import notation

_NOUN = r"(?:answer|option|choice|letter)"
_RIGHT = r"(?:correct|right|best|final|closest|most \w+)"
_ADVERBS = r"(?:(?:\w+ly|therefore|thus|then|hence|indeed|still|also|most|just),? )*"
_BE = r"(?:is|was|(?:would|should|must|will|has to|seems to|appears to) be)"
_ABOUT = r"(?: (?:here|(?:to|for|among|from|of) [^.\n]{1,60}?))?"
_JOINT = (
    rf"(?:(?:{_ABOUT},? {_ADVERBS}{_BE},?|'s)\s*[:=—-]?|\s*[:=>—-])\s*{_ADVERBS}"
    r"(?:not \(?\w\)?,? but )?"
)
_BEFORE_LETTER = rf"(?i:{_NOUN}\s*:?\s*)?"
_LEAD_IN = rf"(?:corresponds? to|matches|(?:which|that|it) {_BE}|it's|so|thus|therefore|hence),? "
# What follows one of these is the answer. Those of an earlier pattern outrank those of a later.
_STATEMENTS = (
    rf"(?i:\b(?:answer|ans|{_RIGHT} (?:{_NOUN}|one|statement|ending)){_JOINT}"
    r"|答案(?:是|为|选)?\s*:?\s*)",
    r"(?i:\b(?:choose|select|pick|go with|going with|opt for|(?:solution|result) is) |故?选"
    rf"|^(?:option|choice|correct){_JOINT})",
    rf"(?i:\b(?:{_LEAD_IN}{_ADVERBS}|(?=answer ))"
    rf"(?=(?:{_NOUN} )?\(?\w\)?(?:[.:]|$| \()|{_NOUN} \(?\w\)?,))",
)
_VERDICT = (
    rf"(?<![\w'])(?<! or )(?<!nor )(?<!and )\(?([A-Z])\)?(?:[,:.]? \([^()\n]*\))? (?i:is "
    rf"{_ADVERBS}(?:the (?:only )?(?:{_RIGHT} (?:{_NOUN}|one)|answer)|correct|right))\b(?!\?)"
)
# A statement that follows one of these phrases is not the response's own choice.
_DISOWNED = (
    r"(?i)(?:\b(?:if|whether|unless|suppose|assume|assuming|not|never|cannot|wrong|incorrect"
    r"|tempting|tempted|might|may)|n't)(?: (?:think|believe|say|sure|mean|that|the|to|we|I|you"
    rf"|{_RIGHT}|{_NOUN}))* $"
)
_REJECTION = r"(?i:\b(?:incorrect|wrong|not (?:correct|right))\b)"
_CONDITION = r"(?i)\b(?:if|had|were|otherwise|unless|without|suppose|assuming)\b"
_RETRACTION = r"(?i)\b(?:wait|actually|correction|mistake|final answer)\b"
# Before these words, "A" is a label. Before any other, it is the article.
_AFTER_LABEL = (
    "(?:because|since|as|which|given|due|for|based|according|per|from|and|but|or|so|is|here|with"
    r"|in|by|rather|instead|not|only|though|although)\b"
)
_SECOND_LETTER = (
    rf"\)?(?:,? \(?or (?:\w+ ){{0,2}}\(?[A-Z]\b|\s*(?:,? and |[,/&+]|(?<=\))\s*(?=\()) ?"
    rf"{_BEFORE_LETTER}\(?[A-Z]\b(?!\)? (?!or |and )[a-z]|'))"
)
_NO_SINGLE_CHOICE = "?"


def chosen_letter(
    response: str, boxes: Sequence[tuple[str, int]], count: int, texts: Sequence[str]
) -> str | None:
    """Returns the last boxed letter, else the last stated one, else that of a quoted option.

    `boxes` has each box's content and where it ends. Without a `count`, any capital is an option.
    """
    reader = _ChoiceReader(count, texts)
    return next(filter(None, reader.candidates(response, boxes)), None)


def plain_text(text: str) -> str:
    """Removes LaTeX, Markdown and HTML formatting."""
    styles = r"</?(?:b|i|em|strong)>|<\|\w+\|>|"
    styles += r"\\(?:text\w*|math\w+|boxed|fbox|mbox|bf|rm|left|right|displaystyle)\b"
    text = re.sub(r"\\[,;:! ]|\\q?quad\b|~|&nbsp;", " ", unicodedata.normalize("NFKC", text))
    text = re.sub(rf"{styles}|\\[()\[\]]|[*${{}}`\"“”]|(?<!\w)_+|_+(?!\w)|(?m:^[ \t]*#+)", "", text)
    text = re.sub(r"[\[【(]{1,2} ?([A-Za-z]) ?[\]】)]{1,2}|(?<!\w)'([A-Z])'", r"(\1\2)", text)
    return re.sub(r" ?\n ?", "\n", re.sub(r"[^\S\n]+", " ", text)).strip()


class _ChoiceReader:
    """Finds option letters in a response, given the number of options and their texts."""

    def __init__(self, count: int, texts: Sequence[str]) -> None:
        self.letters, self.takes_lowercase = ascii_uppercase[: count or None], count > 0
        self.texts = [_comparable(text) for text in texts]

    def candidates(self, response: str, boxes: Sequence[tuple[str, int]]) -> Iterator[str | None]:
        """Yields the letter, or None, that each kind of evidence gives, the strongest first."""
        if boxes:
            content, end = boxes[-1]
            last_line = plain_text(response[:end]).rpartition("\n")[2]
            if len(boxes) > 1 and re.search(r"\b[A-Z]\)?,? (?:or|and) \(?[A-Z]\)?$", last_line):
                yield _NO_SINGLE_CHOICE
            later = self.stated(plain_text(response[end:]))
            yield later if re.search(_RETRACTION, response[end:]) else None
            yield self.labelled(plain_text(content))
            yield later
            yield self.quoted(content)
            yield from (self.labelled(plain_text(content)) for content, _ in boxes[-2::-1])
        plain = plain_text(response)
        yield self.stated(plain)
        lines = [line for line in plain.splitlines() if line] or [""]
        found = [self.labelled(line, strict=True) for line in lines]
        if re.fullmatch(r"\(?[A-Z]\)?\.?", lines[-1]) and not any(found[-2:-1]):
            yield found[-1]
        if len(set(filter(None, found))) == 1:  # several would be a list of the options
            yield found[0] or found[-1]
        yield self.quoted(response)
        yield self.stated(plain, counterfactual=True)

    def stated(self, text: str, counterfactual: bool = False) -> str | None:
        """Returns the letter of the last statement of the strongest kind.

        Statements such as "if x were 2, the answer would be C" count only with `counterfactual`.
        """
        for rank, pattern in enumerate(_STATEMENTS):
            found = [
                (x.start(), self.leading(text[x.end() : x.end() + 500]))
                for x in re.finditer(f"(?m){pattern}", text)
                if counterfactual or not _is_counterfactual(x)
            ]
            if rank == 1:
                found += [(x.start(), self.leading(x[1])) for x in re.finditer(_VERDICT, text)]
            for start, letter in sorted(found, key=lambda x: -x[0]):
                if letter and not re.search(_DISOWNED, text[max(start - 50, 0) : start]):
                    return letter
        return None

    def labelled(self, text: str, strict: bool = False) -> str | None:
        """Reads a box or a line such as "B", "(B) 17" or "B. 17", but not "B = 17"."""
        text = re.sub(rf"(?i)^(?:the )?(?:{_RIGHT} )?{_NOUN}(?: is)?:? ?", "", text)
        if strict and re.search(_REJECTION, text):
            return self.quoted(text)
        follows = r"$|[.):]| \(| -+ |, | because | since " + ("" if strict else r"|[,/]| \w")
        if not strict and re.fullmatch(r"[A-Z]( [A-Z])+|([A-Z][.)] .*[,;] )+[A-Z][.)] .*", text):
            return self.quoted(text) or _NO_SINGLE_CHOICE
        if re.match(rf"\(?[A-Za-z](?:{follows})", text) or self.with_own_text(text):
            return self.leading(text)
        trailing = not strict and re.fullmatch(r"[^()]+ \(([A-Z])\)", text)  # 17 (B)
        return self.leading(trailing[1]) if trailing else None

    def with_own_text(self, line: str) -> str | None:
        """Reads a letter beside its option's text, as in "B south" or "south (B)"."""
        found = re.fullmatch(r"(?P<letter>[A-Z])[ .-](?P<text>.+)", line)
        found = found or re.fullmatch(r"(?P<text>.+) \((?P<letter>[A-Z])\)\.?", line)
        return found["letter"] if found and self.quoted(found["text"]) == found["letter"] else None

    def leading(self, text: str) -> str | None:
        """Reads the option that `text` starts with, by its letter or its whole text."""
        line = text.partition("\n")[0]
        quoted = self.quoted(line) or self.quoted(re.split(r"[.,] | because | since ", line)[0])
        found = re.match(rf"({_BEFORE_LETTER}\(?)([A-Za-z])(?![A-Za-z\d'^_=]|[.-][a-z]| =)", text)
        if not found:
            return quoted or self.with_own_text(line)
        letter, rest, is_marked = found[2].upper(), text[found.end() :], bool(found[1])
        if letter not in self.letters:
            return quoted or (_NO_SINGLE_CHOICE if re.fullmatch(r"\(?[A-Z]\)?\.?", line) else None)
        is_phrase = quoted and len(self.texts[ascii_uppercase.index(quoted)]) > 1
        if is_phrase and not is_marked and re.match(r",? \w", rest):
            return quoted  # "B cells", or "A and B" where that is an option
        if re.match(_SECOND_LETTER, rest):
            return _NO_SINGLE_CHOICE
        starts_list = letter == "A" and re.match(rf"[.):].*\n+\(?B[.):] (?!.*{_REJECTION})", rest)
        if starts_list or re.match(r"\)?\?", rest):
            return None  # a question, or the start of a list of the options
        if found[2].islower() and not (
            self.takes_lowercase and re.match(r"\.?(\n|$)|\)|\. ", rest)
        ):
            return None
        is_word = letter in "AI" and re.match(rf" (?!{_AFTER_LABEL})[a-z]", rest)
        return self.with_own_text(line) if is_word and not is_marked else letter

    def quoted(self, text: str) -> str | None:
        """Returns the letter of the one option whose text equals `text`."""
        text = _comparable(text)
        return (
            self.letters[self.texts.index(text)] if text and self.texts.count(text) == 1 else None
        )


def _is_counterfactual(statement: re.Match[str]) -> bool:
    """Returns whether a statement says what the answer would be under some condition."""
    text, start, end = statement.string, statement.start(), statement.end()
    before = re.split(r"[.!?] |\n", text[max(start - 200, 0) : start])[-1]
    after = re.split(r"[.!?] |\n", text[end : end + 200])[0]
    return "would" in statement[0] and bool(re.search(_CONDITION, f"{before} {after}"))


def _comparable(text: str) -> str:
    """Normalises formatting, spacing and case, so that an option's text can be matched."""
    text = re.sub(r"\\[dt]?frac\{(\w+)\}\{(\w+)\}", r"\1/\2", notation.standard(text))
    text = re.sub(r"(?<=\d)\*(?=\d)|\}\{", " @ ", text)  # so that 2*3 does not become 23
    return re.sub(r"(?<!\d) | (?!\d)|\\(?=%)", "", plain_text(text).lower()).removesuffix(".")
