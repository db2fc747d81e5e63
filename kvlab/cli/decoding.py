"""The commands that generate text: `generate` and `chat`."""

import io
import sys
from collections.abc import Iterator
from typing import Any

import kvlab
from kvlab.cli import flags, inputs
from kvlab.cli.command import Flag, Values, command
from kvlab.cli.output import byte_counts, print_cache, print_table, print_traffic, write_reply

_CUT_OFF = {
    "length": "; cut off by --max-new-tokens",
    "context": "; cut off at the end of the model's context, so /reset to go on",
}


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
    cache=flags.CACHE,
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
    policy = inputs.eviction_policy(values)
    streams = len(prompts) == 1 and not values.json
    return kvlab.generate(
        inputs.load_model(values),
        prompts,
        on_text=(lambda _, text: write_reply(text, sys.stdout)) if streams else None,
        progress=not streams,
        **values.rest(policy=policy, document=document),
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
    cache=[*flags.CACHE, flags.PREFILL_CHUNK],
    offloading=flags.OFFLOADING,
    devices=[flags.MESH],
)
def chat(values: Values) -> Any:
    """Chat with a model within a KV cache budget. Each line of input is a turn.

    /reset starts over. Ctrl-D or Ctrl-C ends the conversation.

    Example: kvlab chat --model HuggingFaceTB/SmolLM2-135M-Instruct --policy h2o --budget 256
    """
    policy = inputs.eviction_policy(values)
    replies = sys.stderr if values.json else sys.stdout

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
        inputs.load_model(values),
        _input_lines(**values.take(flags.ENCODING)),
        on_text=lambda text: write_reply(text, replies),
        on_turn=show_turn,
        **values.rest(policy=policy),
    )
    print(file=sys.stderr)  # ends the line of an input prompt or an interrupted reply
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
