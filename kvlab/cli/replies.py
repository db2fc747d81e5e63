"""Writes a model's text as it arrives."""

from typing import TextIO

from kvlab.terminal import printable


def write_reply(text: str, stream: TextIO) -> None:
    """Spells out control characters on a terminal, and gives a file or a pipe the exact text."""
    stream.writelines([printable(text) if stream.isatty() else text])  # `write` would always escape
    stream.flush()
