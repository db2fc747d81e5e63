"""Lays out training rows: passages of text, each followed by quotations from earlier in the row.

A model copies a quotation from its source, so its attention there shows what each head would need
in order to recall any token. This is KVzip's re-reading (Kim et al., arXiv 2505.23416), in pieces
that the model must find by their content.
"""

from typing import NamedTuple

import numpy as np

SHORTEST_ROW = 32
_TEXT_PIECES, _QUOTED_PIECES, _LONGEST_PIECE = 12, 4, 32
_SECTION = _TEXT_PIECES + _QUOTED_PIECES
# Queries in a token's own piece and the next are left out: the policy's window serves them.
NEAREST_PIECE = 2


class QuotingRow(NamedTuple):
    """A row's tokens, and for each piece the piece that it quotes, or -1 if it is new text."""

    tokens: np.ndarray
    sources: np.ndarray


class RowShape(NamedTuple):
    """A row has `passages` sections of 16 equal pieces, of which the last 4 are quotations."""

    passages: int
    piece: int  # the length of each, in tokens

    @classmethod
    def within(cls, context: int) -> "RowShape":
        """Returns the longest row that fits the context, with as few sections as possible."""
        passages = -(-context // (_SECTION * _LONGEST_PIECE))
        return cls(passages, context // (_SECTION * passages))

    @property
    def length(self) -> int:
        return self.passages * _SECTION * self.piece

    @property
    def passage_length(self) -> int:
        return _TEXT_PIECES * self.piece

    @property
    def text_length(self) -> int:
        return self.passages * self.passage_length

    def row(self, text: np.ndarray, rng: np.random.Generator) -> QuotingRow:
        """Builds a row from `text_length` tokens. No piece is quoted twice."""
        pieces: list[np.ndarray] = []
        sources: list[int] = []
        for passage in text.reshape(self.passages, _TEXT_PIECES, self.piece):
            pieces += list(passage)
            sources += [-1] * _TEXT_PIECES
            for _ in range(_QUOTED_PIECES):
                earlier = range(len(pieces) - NEAREST_PIECE)
                source = rng.choice([x for x in earlier if sources[x] < 0 and x not in sources])
                pieces.append(pieces[source])
                sources.append(source)
        return QuotingRow(np.concatenate(pieces).astype(np.int32), np.array(sources))
