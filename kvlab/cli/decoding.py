"""The commands that read and generate text: `read`, `generate` and `chat`."""

import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvlab
from kvlab.cli import flags, inputs
from kvlab.cli.command import REQUIRED, Flag, Values, command
from kvlab.cli.output import byte_counts, print_cache, print_table, print_traffic, write_reply

_CUT_OFF = {
    "length": "; cut off by --max-new-tokens",
    "context": "; cut off at the end of the model's context, so /reset to go on",
}
_SAVED_CACHE = Flag(
    "--cache",
    str,
    "Go on from the KV cache that `read` or `chat --out` saved here, under its policy and dtype.",
    metavar="DIR",
)
_DOCUMENT = Flag("--document", str, "The text file to read.", REQUIRED, metavar="FILE")
_OUT = Flag("--out", str, "The folder to save the KV cache in. It replaces an earlier one there.")


@dataclass(frozen=True)
class _Reading:
    """What `read` prints."""

    out: Path
    tokens: int
    nbytes: int
    cache_dtype: str | None
    policy: str
    budget: float | None
    policy_settings: dict[str, Any]


def _show_reading(result: _Reading, values: Values) -> None:
    print(
        f"Saved the KV cache of {result.tokens:,} tokens in {result.out}: {result.nbytes:,} bytes"
    )


@command(
    _show_reading,
    model=[flags.MODEL, *flags.LOADING, flags.EXTRAPOLATE],
    document=[_DOCUMENT, flags.ENCODING, flags.RAW],
    cache=[*flags.CACHE, flags.PREFILL_CHUNK],
    offloading=flags.OFFLOADING,
    devices=flags.DEVICES,
    output=[_OUT.but(default=REQUIRED)],
)
def read(values: Values) -> Any:
    """Read a document once, and save its KV cache for `generate --cache` and `chat --cache`.

    Example: kvlab read --model runs/lrkv --document manual.txt --out manual.kv
    """
    from kvlab.checkpoints.caches.folder import check_destination
    from kvlab.model.cache import record_of
    from kvlab.retention.by_name import describe

    text = inputs.read_document(values.document, values.encoding)
    values.take(_DOCUMENT, flags.ENCODING, _OUT)
    inputs.join_hosts(values)
    policy, out = inputs.eviction_policy(values), check_destination(values.out)
    cache = kvlab.read_document(inputs.load_model(values), text, **values.rest(policy=policy))
    kvlab.save(cache, out)
    tokens = int(record_of(cache).fed[0])
    return _Reading(out, tokens, cache.nbytes, cache.dtype, **describe(cache.policy))


def _saved_cache(values: Values) -> Any:
    return None if values.cache is None else kvlab.load_cache(values.cache)


def _show_generation(result: Any, values: Values) -> None:
    outputs = result.outputs
    blocks = (f"--- {n} ---\n{output.text}" for n, output in enumerate(outputs, start=1))
    was_streamed = len(outputs) == 1
    write_reply("\n" if was_streamed else "\n".join(blocks) + "\n", sys.stdout)
    if values.logprobs:
        rows = [
            (str(number), repr(result.tokenizer.token_text(token)), f"{logprob:.4f}")
            for number, output in enumerate(outputs, start=1)
            for token, logprob in zip(output.tokens, output.logprobs, strict=True)
        ]
        print()
        print_table(("Prompt", "Token", "Log-probability"), rows)
    if cut := sum(output.finish_reason == "context" for output in outputs):
        print(
            f"{cut} of {len(outputs)} answers stopped at the end of the model's context.",
            file=sys.stderr,
        )
    if any(output.answer_evicted for output in outputs):
        print(
            "Tokens of an answer were evicted from the KV cache. Raise --budget.", file=sys.stderr
        )
    cache = f"Peak KV cache: {result.peak_cache_tokens:,} tokens"
    speed = f", {result.decode_tokens_per_s:,.1f} tokens/s" if result.decode_tokens_per_s else ""
    print(cache + speed, file=sys.stderr)
    print_cache(result, sys.stderr)
    print_traffic(result.experts)


@command(
    _show_generation,
    model=[flags.MODEL, *flags.LOADING, flags.EXTRAPOLATE],
    prompts=[
        *flags.PROMPTS,
        Flag(
            "--document",
            str,
            "A text file that is read once, and cut to the budget before any prompt is seen. "
            "Each prompt is a question on it.",
            metavar="FILE",
        ),
    ],
    sampling=[
        flags.MAX_NEW_TOKENS,
        *flags.SAMPLING,
        flags.REPETITION_PENALTY,
        Flag("--stop", list[str], "Stop a sequence when it produces this string. Repeatable."),
        Flag("--ignore-eos", bool, "Keep generating after end-of-sequence tokens.", False),
    ],
    cache=[*flags.CACHE, _SAVED_CACHE],
    offloading=flags.OFFLOADING,
    batching=[
        flags.BATCH_SIZE.but(help="Number of rows that decode at once. Default: one per prompt."),
        flags.PREFILL_CHUNK,
    ],
    devices=flags.DEVICES,
    output=[Flag("--logprobs", bool, "Also give the log-probability of each new token.", False)],
)
def generate(values: Values) -> Any:
    """Generate text from prompts. With a single prompt, the text is streamed.

    Example: kvlab generate --model runs/lrkv --prompt "def main(" --temperature 0.8
    """
    prompts, document = inputs.read_prompts(**values.take(*flags.PROMPTS)), None
    if values.document is not None:
        document = inputs.read_document(values.document, values.encoding)
    inputs.join_hosts(values)
    policy, cache = inputs.eviction_policy(values), _saved_cache(values)
    streams = len(prompts) == 1 and not values.json
    return kvlab.generate(
        inputs.load_model(values),
        prompts,
        on_text=(lambda _, text: write_reply(text, sys.stdout)) if streams else None,
        progress=not streams,
        **values.rest(policy=policy, document=document, cache=cache),
    )


def _show_chat(result: Any, values: Values) -> None:
    print_cache(result, sys.stderr)
    print_traffic(result.experts)


@command(
    _show_chat,
    model=[flags.MODEL, *flags.LOADING, flags.EXTRAPOLATE],
    prompts=[
        Flag("--system", str, "A system message that opens the conversation."),
        flags.ENCODING,
    ],
    sampling=[flags.MAX_NEW_TOKENS.but(default=512), *flags.SAMPLING, flags.REPETITION_PENALTY],
    cache=[*flags.CACHE, _SAVED_CACHE, flags.PREFILL_CHUNK],
    offloading=flags.OFFLOADING,
    devices=[flags.MESH],
    output=[_OUT.but(help="Save the conversation's KV cache in this folder when it ends.")],
)
def chat(values: Values) -> Any:
    """Chat with a model within a KV cache budget. Each line of input is a turn.

    /reset starts over. Ctrl-D or Ctrl-C ends the conversation.

    Example: kvlab chat --model HuggingFaceTB/SmolLM2-135M-Instruct --policy h2o --budget 256
    """
    from kvlab.checkpoints.caches.folder import check_destination

    out = check_destination(values.out) if values.take(_OUT) else None
    policy, cache = inputs.eviction_policy(values), _saved_cache(values)
    replies = sys.stderr if values.json else sys.stdout

    def show_turn(turn: Any) -> None:
        if turn.error:
            print(f"Refused: {turn.error} The conversation is as it was.", file=sys.stderr)
        elif turn.finish_reason == "reset":
            state = "as it was loaded." if cache else "empty. This is a new conversation."
            print(f"[The KV cache is {state}]", file=sys.stderr)
        else:
            print(file=replies, flush=True)
            cut = _CUT_OFF.get(turn.finish_reason, "")
            size = f"{turn.peak_cache_tokens:,} tokens, {byte_counts(turn)}"
            print(f"[KV cache: {size}{cut}]", file=sys.stderr)

    model = inputs.load_model(values)  # kept, so that saving can fingerprint it
    result = kvlab.chat(
        model,
        _input_lines(**values.take(flags.ENCODING)),
        on_text=lambda text: write_reply(text, replies),
        on_turn=show_turn,
        **values.rest(policy=policy, cache=cache),
    )
    print(file=sys.stderr)  # ends the line of an input prompt or an interrupted reply
    if out and result.cache:
        kvlab.save(result.cache, out)
        print(f"Saved the conversation. To go on with it: --cache {out}", file=sys.stderr)
    elif out:
        print(f"The conversation is empty, so nothing was saved in {out}.", file=sys.stderr)
    return result


def _input_lines(encoding: str = "utf-8") -> Iterator[str]:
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
