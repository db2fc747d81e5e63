"""A link says how some of our arrays and some of their tensors hold the same numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np


class Layout(NamedTuple):
    """Views of one tensor, whose output channels are last in ours."""

    to_theirs: Callable[[np.ndarray], np.ndarray]
    to_ours: Callable[[np.ndarray], np.ndarray]


def _transpose(x: np.ndarray) -> np.ndarray:
    return x.mT if x.ndim > 1 else x


AS_IS = Layout(lambda x: x, lambda x: x)
TRANSPOSED = Layout(_transpose, _transpose)
CONVOLUTION = Layout(lambda x: x.T[:, None], lambda x: x[:, 0].T)
PER_HEAD = Layout(lambda x: x[None, None, :, None], np.ravel)


@dataclass(frozen=True)
class Link:
    """Our arrays, side by side and with their columns in `order`, are theirs side by side."""

    ours: Sequence[str]
    theirs: Sequence[str]
    layout: Layout = TRANSPOSED
    order: np.ndarray | None = None
    stacked: bool = False  # theirs are our first axis instead: one for each expert
    offset: float = 0.0  # ours = theirs + offset

    def their_shape(self, shapes: Mapping[str, Any]) -> tuple[int, ...]:
        *rows, _ = shapes[self.ours[0]].shape
        columns = sum(shapes[name].shape[-1] for name in self.ours)
        shape = (*rows[1:], columns) if self.stacked else (*rows, columns // len(self.theirs))
        return self.layout.to_theirs(np.broadcast_to(0, shape)).shape

    def read(
        self, tensor: Callable[[str], np.ndarray], shapes: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        pieces = [self.layout.to_ours(tensor(name)) for name in self.theirs]
        joined = np.stack(pieces) if self.stacked else _side_by_side(pieces)
        if self.order is not None:
            joined = joined[..., np.argsort(self.order)]
        if self.offset:
            joined = joined.astype(np.float32) + self.offset
        cuts = np.cumsum([shapes[name].shape[-1] for name in self.ours[:-1]], dtype=int)
        return dict(zip(self.ours, np.split(joined, cuts, axis=-1), strict=True))

    def write(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        joined = _side_by_side([np.asarray(arrays[name]) for name in self.ours])
        if self.order is not None:
            joined = joined[..., self.order]
        if self.offset:
            joined = joined - self.offset
        pieces = list(joined) if self.stacked else np.split(joined, len(self.theirs), axis=-1)
        return {
            name: np.ascontiguousarray(self.layout.to_theirs(piece))
            for name, piece in zip(self.theirs, pieces, strict=True)
        }


def _side_by_side(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=-1)


def interleave(sizes: Sequence[int], groups: int) -> np.ndarray:
    """The order that takes the first group of every part, then the second of each, and so on."""
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
    return np.concatenate([part.reshape(groups, -1) for part in parts], axis=1).ravel()


def neighbouring_pairs(plain: int, rotary: int, heads: int = 1) -> np.ndarray:
    """The order that puts each rotary pair side by side, in heads that end with them."""
    head = np.concatenate([np.arange(plain), plain + interleave([rotary // 2] * 2, rotary // 2)])
    return (np.arange(heads)[:, None] * len(head) + head).ravel()


_LEAVES = {"kernel": "weight", "gain": "weight", "bias": "bias"}


def module_links(ours: list[str], theirs: list[str], **options: Any) -> Iterator[Link]:
    for our_leaf, their_leaf in _LEAVES.items():
        yield Link(
            [f"{x}.{our_leaf}" for x in ours], [f"{x}.{their_leaf}" for x in theirs], **options
        )


def renamed_links(table: dict[str, str]) -> Iterator[Link]:
    for ours, theirs in table.items():
        yield from module_links([ours], [theirs])


def prefixed(ours: str, theirs: str, links: Any) -> Iterator[Link]:
    for link in links:
        yield replace(
            link, ours=[ours + x for x in link.ours], theirs=[theirs + x for x in link.theirs]
        )
