"""`kvlab chat`: holds a conversation in the terminal."""

import io
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import byte_counts, print_cache, print_json, print_traffic
from kvlab.cli.replies import write_reply

_CUT_OFF = {
    "length": "; cut off by --max-new-tokens",
    "context": "; cut off at the end of the model's context, so /reset to go on",
}


def chat(
    *,
    model: options.Model,
    system: Annotated[
        str | None, Option(help="A system message that opens the conversation.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = 512,
    extrapolate: options.Extrapolate = False,
    encoding: options.Encoding = "utf-8",
    sampling: groups.Sampling,
    repetition_penalty: options.RepetitionPenalty = None,
    prefill_chunk: options.PrefillChunk = None,
    retention: groups.Retention,
    cache_dtype: options.CacheDtype = None,
    experts: groups.Offloading,
    loading: groups.Loading,
    mesh: options.Mesh = None,
    common: groups.Common,
) -> None:
    """Chat with a model within a KV cache budget. Each line of input is a turn.

    /reset starts over. Ctrl-D or Ctrl-C ends the conversation.

    Example: kvlab chat --model HuggingFaceTB/SmolLM2-135M-Instruct --policy h2o --budget 256
    """
    policy = retention.make()
    replies = sys.stderr if common.json else sys.stdout

    def show_turn(turn: Any) -> None:
        if turn.error:
            print(f"Refused: {turn.error} The conversation is as it was.", file=sys.stderr)
        elif turn.finish_reason == "reset":
            print("[The KV cache is empty. This is a new conversation.]", file=sys.stderr)
        else:
            print(file=replies, flush=True)
            cut = _CUT_OFF.get(turn.finish_reason, "")
            size = f"{turn.peak_cache_tokens:,} tokens, {byte_counts(turn)}"
            print(f"[KV cache: {size}{cut}]", file=sys.stderr)

    result = kvlab.chat(
        loading.load(model, mesh, experts),
        _input_lines(encoding),
        system=system,
        policy=policy,
        cache_dtype=cache_dtype,
        max_new_tokens=max_new_tokens,
        extrapolate=extrapolate,
        repetition_penalty=repetition_penalty,
        prefill_chunk=prefill_chunk,
        on_text=lambda text: write_reply(text, replies),
        on_turn=show_turn,
        **vars(sampling),
        **experts.arguments(),
    )
    print(file=sys.stderr)  # ends the line of an input prompt or an interrupted reply
    if common.json:
        print_json(result)
    else:
        print_cache(result, sys.stderr)
        print_traffic(result.experts)


def _input_lines(encoding: str) -> Iterator[str]:
    """Yields each line of standard input that is not blank, and prompts for it in a terminal."""
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that invalid bytes refuse only their own turn
        piped = "utf-8-sig" if encoding == "utf-8" else encoding
        sys.stdin.reconfigure(encoding=None if is_terminal else piped, errors="surrogateescape")
    if is_terminal:
        print("Type /reset to start over, and Ctrl-D to leave.", file=sys.stderr)
    while True:
        print("> " * is_terminal, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
