"""`kvlab eval perplexity`: measures a model's perplexity on text."""

from dataclasses import replace
from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_cache, print_json, print_traffic


def perplexity(
    *,
    model: options.Model,
    data: Annotated[list[str], Option(help=options.DATA_HELP)],
    context: Annotated[
        int | None, Option(help="Window length in tokens. Default: up to 1,024.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="Read only this many tokens.")] = None,
    only_full_windows: Annotated[
        bool,
        Option(
            "--only-full-windows",
            help="Join short documents, and drop a long one's short last window.",
        ),
    ] = False,
    extrapolate: options.Extrapolate = False,
    kl: Annotated[
        bool,
        Option(
            "--kl", help="Also give the KL divergence from this model with a full, exact KV cache."
        ),
    ] = False,
    reference: Annotated[
        str | None,
        Option(help="Give the KL divergence from this other model. It must share the tokenizer."),
    ] = None,
    text_field: options.TextField = "text",
    encoding: options.Encoding = "utf-8",
    split: Annotated[str, Option(help="The split of a TFDS dataset.")] = "test",
    data_dir: options.DataDir = None,
    retention: groups.Retention,
    cache_dtype: options.CacheDtype = None,
    experts: groups.Offloading,
    loading: groups.Loading,
    batch_size: options.BatchSize = None,
    mesh: options.Mesh = None,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Measure perplexity on text, in consecutive windows.

    Example: kvlab eval perplexity --model openai-community/gpt2 --data speech.txt
    """
    from kvlab.configs import io
    from kvlab.data.sources import find_source

    choices = {"text_field": text_field, "split": split, "tfds_dir": data_dir, "encoding": encoding}
    source = find_source(data, io.from_dict({"data": choices}).data)
    source.check()
    hosts.join()
    policy = retention.make()
    # --revision belongs to --model. The reference names its own, as NAME@REVISION.
    original = None if reference is None else replace(loading, revision=None).load(reference, mesh)
    result = kvlab.perplexity(
        scored := loading.load(model, mesh, experts),
        source,
        policy=policy,
        cache_dtype=cache_dtype,
        kl=kl,
        reference=original,
        context=context,
        max_tokens=max_tokens,
        only_full_windows=only_full_windows,
        extrapolate=extrapolate,
        batch_size=batch_size,
        **experts.arguments(),
    )
    if common.json:
        print_json(result)
    else:
        windows = ", beside the sliding windows" if scored.config.windowed_layers else ""
        print(
            f"Perplexity {result.perplexity:.3f} over {result.tokens:,} tokens in windows of "
            f"{result.context:,}, with {result.cache_bytes_per_token:,} KV cache bytes per token"
            f"{windows}."
        )
        print(f"Loss: {_with_error(result.loss, result.loss_standard_error)}")
        if result.kl is not None:
            origin = reference or "the full KV cache"
            kl_text = _with_error(result.kl, result.kl_standard_error)
            print(f"KL divergence from {origin}: {kl_text}")
        if result.budget_share:
            print(f"Each window's budget is {result.budget_share:g} of its length. The longest:")
        print_cache(result)
        print_traffic(result.experts)


def _with_error(nats: float, error: float | None) -> str:
    return f"{nats:.4g} nats per token" + (
        "." if error is None else f", standard error {error:.2g}."
    )
