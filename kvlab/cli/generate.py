"""`kvlab generate`: generates text from prompts."""

import sys
from typing import Annotated, Any

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_cache, print_json, print_table, print_traffic
from kvlab.cli.replies import write_reply
from kvlab.errors import KvlabError
from kvlab.io.files import local_path
from kvlab.io.text_files import read_text


def generate(
    *,
    model: options.Model,
    prompts: groups.Prompts,
    document: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A text file that is read once, and cut to the budget before any prompt is seen. "
            "Each prompt is a question on it.",
        ),
    ] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Also give the log-probability of each new token.")
    ] = False,
    max_new_tokens: options.MaxNewTokens = 128,
    extrapolate: options.Extrapolate = False,
    sampling: groups.Sampling,
    repetition_penalty: options.RepetitionPenalty = None,
    stop: Annotated[
        list[str] | None, Option(help="Stop a sequence when it produces this string. Repeatable.")
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Keep generating after end-of-sequence tokens.")
    ] = False,
    prefill_chunk: options.PrefillChunk = None,
    retention: groups.Retention,
    cache_dtype: options.CacheDtype = None,
    experts: groups.Offloading,
    loading: groups.Loading,
    batch_size: Annotated[
        int | None, Option(help="Number of rows that decode at once. Default: one per prompt.")
    ] = None,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Generate text from prompts. With a single prompt, the text is streamed.

    Example: kvlab generate --model runs/lrkv --prompt "def main(" --temperature 0.8
    """
    texts = prompts.read()
    document_text = None if document is None else _read_document(document, prompts.encoding)
    hosts.join()
    policy = retention.make()
    streams = len(texts) == 1 and not common.json
    result = kvlab.generate(
        loading.load(model, mesh, experts),
        texts,
        policy=policy,
        cache_dtype=cache_dtype,
        document=document_text,
        logprobs=logprobs,
        max_new_tokens=max_new_tokens,
        extrapolate=extrapolate,
        repetition_penalty=repetition_penalty,
        stop=stop or (),
        ignore_eos=ignore_eos,
        batch_size=batch_size,
        prefill_chunk=prefill_chunk,
        on_text=(lambda _, text: write_reply(text, sys.stdout)) if streams else None,
        progress=not streams,
        **vars(sampling),
        **experts.arguments(),
    )
    if common.json:
        print_json(result)
        return
    blocks = (f"--- {n} ---\n{output.text}" for n, output in enumerate(result.outputs, start=1))
    write_reply("\n" if streams else "\n".join(blocks) + "\n", sys.stdout)
    if logprobs:
        _print_logprobs(result)
    if cut := sum(output.finish_reason == "context" for output in result.outputs):
        print(
            f"{cut} of {len(texts)} answers stopped at the end of the model's context.",
            file=sys.stderr,
        )
    if any(output.answer_evicted for output in result.outputs):
        print(
            "Tokens of an answer were evicted from the KV cache. Raise --budget.", file=sys.stderr
        )
    cache = f"Peak KV cache: {result.peak_cache_tokens:,} tokens"
    speed = f", {result.decode_tokens_per_s:,.1f} tokens/s" if result.decode_tokens_per_s else ""
    print(cache + speed, file=sys.stderr)
    print_cache(result, sys.stderr)
    print_traffic(result.experts)


def _read_document(location: str, encoding: str) -> str:
    from kvlab.inference.text_size import MAX_TEXT_BYTES

    path = local_path(location, "--document")
    # No encoding takes more than four times the bytes of UTF-8.
    if path.is_file() and (size := path.stat().st_size) > 4 * MAX_TEXT_BYTES:
        raise KvlabError(
            f"{path} has {size:,} bytes, and a document may have {MAX_TEXT_BYTES:,}. "
            "Use a part of it."
        )
    return read_text(path, encoding=encoding)


def _print_logprobs(result: Any) -> None:
    rows = [
        (str(number), repr(result.tokenizer.token_text(token)), f"{logprob:.4f}")
        for number, output in enumerate(result.outputs, start=1)
        for token, logprob in zip(output.tokens, output.logprobs, strict=True)
    ]
    print()
    print_table(("Prompt", "Token", "Log-probability"), rows)
