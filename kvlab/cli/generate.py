"""`kvlab generate`: generates text from prompts."""

import sys
from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_traffic


def generate(
    *,
    model: options.Model,
    prompts: groups.Prompts,
    max_new_tokens: options.MaxNewTokens = 128,
    sampling: groups.Sampling,
    repetition_penalty: Annotated[
        float | None, Option(help="Penalty on tokens that already occurred. 1 disables it.")
    ] = None,
    stop: Annotated[
        list[str] | None, Option(help="Stop a sequence when it produces this string. Repeatable.")
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Keep generating after end-of-sequence tokens.")
    ] = False,
    prefill_chunk: options.PrefillChunk = None,
    retention: groups.Retention,
    experts: groups.Offloading,
    loading: groups.Loading,
    batch_size: options.BatchSize = None,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Generate text from prompts. With a single prompt, the text is streamed.

    Example: kvlab generate --model runs/lrkv --prompt "def main(" --temperature 0.8
    """
    texts = prompts.read()
    hosts.join()
    policy = retention.make()
    streams = len(texts) == 1 and not common.json
    result = kvlab.generate(
        loading.load(model, mesh, experts.expert_slots),
        texts,
        policy=policy,
        max_new_tokens=max_new_tokens,
        repetition_penalty=repetition_penalty,
        stop=stop or (),
        ignore_eos=ignore_eos,
        batch_size=batch_size,
        prefill_chunk=prefill_chunk,
        on_text=(lambda _, text: print(text, end="", flush=True)) if streams else None,
        progress=not streams,
        **vars(sampling),
        **vars(experts),
    )
    if common.json:
        print_json(result)
        return
    blocks = (f"--- {n} ---\n{output.text}" for n, output in enumerate(result.outputs, start=1))
    print("" if streams else "\n".join(blocks), flush=True)
    if any(output.answer_evicted for output in result.outputs):
        print(
            "Tokens of an answer were evicted from the KV cache. Raise --budget.", file=sys.stderr
        )
    cache = f"Peak KV cache: {result.peak_cache_tokens:,} tokens, {result.peak_cache_bytes:,} bytes"
    speed = f", {result.decode_tokens_per_s:,.1f} tokens/s" if result.decode_tokens_per_s else ""
    print(cache + speed, file=sys.stderr)
    print_traffic(result.experts)
