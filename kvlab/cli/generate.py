"""`kvlab generate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import options
from kvlab.cli.output import print_json
from kvlab.errors import KvlabError
from kvlab.files import holds_records, read_field, read_text


def generate(
    model: options.Model,
    prompt: Annotated[list[str] | None, Option(help="A prompt. Repeatable.")] = None,
    prompts: Annotated[
        Path | None, Option(help="A file with a prompt to a line, or JSONL with `prompt`.")
    ] = None,
    raw: options.Raw = False,
    max_new_tokens: options.MaxNewTokens = 128,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    repetition_penalty: Annotated[float | None, Option(help="1 is none.")] = None,
    stop: Annotated[list[str] | None, Option(help="A string that ends a row. Repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past stop tokens.")] = False,
    prefill_chunk: options.PrefillChunk = None,
    policy: options.Policy = "full",
    budget: options.Budget = None,
    sinks: options.Sinks = None,
    window: options.Window = None,
    by_slot: options.BySlot = False,
    beyond_prompt: options.BeyondPrompt = False,
    predictor: options.Predictor = None,
    keep_share: options.KeepShare = None,
    answer_marker: options.AnswerMarker = None,
    tokenizer: options.Tokenizer = None,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    num_processes: options.NumProcesses = None,
    process_id: options.ProcessId = None,
    plugins: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Continue prompts. A single prompt's text appears as it is decoded.

    Example: kvlab generate --model runs/lrkv --prompt "def main(" --temperature 0.8
    """
    texts = (prompt or []) + (_read_prompts(prompts) if prompts else [])
    if not texts:
        raise KvlabError("There is no prompt. Give --prompt TEXT, or --prompts FILE with some.")
    options.join(coordinator, num_processes, process_id)
    from kvlab.retention import make_policy

    chosen = make_policy(
        policy,
        budget=budget,
        sinks=sinks,
        window=window,
        by_slot=by_slot,
        beyond_prompt=beyond_prompt,
        predictor=predictor,
        keep_share=keep_share,
        answer_marker=answer_marker,
    )
    streams = len(texts) == 1 and not json
    result = kvlab.generate(
        kvlab.load(model, dtype, tokenizer=tokenizer, mesh=mesh),
        texts,
        policy=chosen,
        raw=raw,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop or (),
        ignore_eos=ignore_eos,
        seed=seed,
        batch_size=batch_size,
        prefill_chunk=prefill_chunk,
        on_text=(lambda _, text: print(text, end="", flush=True)) if streams else None,
    )
    if json:
        print_json(result)
        return
    blocks = (f"--- {n} ---\n{output.text}" for n, output in enumerate(result.outputs, start=1))
    print("" if streams else "\n".join(blocks), flush=True)
    if any(output.answer_evicted for output in result.outputs):
        print("The budget was too small to keep a whole answer. Raise it.", file=sys.stderr)
    cache = f"{result.peak_cache_tokens:,} tokens cached in {result.peak_cache_bytes:,} bytes"
    speed = f", {result.decode_tokens_per_s:,.1f} tokens/s" if result.decode_tokens_per_s else ""
    print(cache + speed, file=sys.stderr)


def _read_prompts(path: Path) -> list[str]:
    if holds_records(path):
        return list(read_field(path, "prompt", "Put each prompt under that name."))
    return [line for line in read_text(path).split("\n") if line.strip()]
