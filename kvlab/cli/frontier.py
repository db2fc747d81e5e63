"""`kvlab frontier`: the best quality for each size of KV cache."""

from typing import Annotated

from typer import Option

import kvlab
from kvlab.cli import groups, options
from kvlab.cli.output import print_json, print_table


def frontier(
    *,
    model: options.Model,
    out: Annotated[str, Option(help="The folder for the report and all that methods need.")],
    data: Annotated[
        list[str] | None,
        Option(help=f"Text to score. {options.DATA_HELP} Default: built-in prose, code and maths."),
    ] = None,
    methods: Annotated[
        str | None,
        Option(
            help="Methods, separated by commas. Each joins a conversion, a policy and a cache "
            "dtype, or some of them, as in mla+h2o+int8. Default: int8, int4 and learned+int8."
        ),
    ] = None,
    ratios: Annotated[
        str, Option(help="How many times smaller than the full bf16 cache, separated by commas.")
    ] = "2,4,8,16",
    context: Annotated[
        int | None, Option(help="Window length in tokens. Default: up to 1,024.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(help="Score about this many tokens. Default: 6,144.")
    ] = None,
    extrapolate: options.Extrapolate = False,
    calibration_data: Annotated[
        list[str] | None,
        Option(help="Other text, to fit methods to. Repeatable. Default: the model samples it."),
    ] = None,
    predictor: Annotated[
        str | None, Option(help="A folder from train-policy, to use instead of training one.")
    ] = None,
    recall: Annotated[
        str | None, Option(help="A task of eval recall, such as needle, to test each point on.")
    ] = None,
    problems: Annotated[
        str | None, Option(help="A file of problems, as for eval reasoning, to test each point on.")
    ] = None,
    samples: Annotated[int, Option(help="Number of recall examples, and of problems.")] = 32,
    max_new_tokens: options.MaxNewTokens = 512,
    speed: Annotated[bool, Option(help="Time decoding, against the full cache.")] = True,
    batch_size: Annotated[int, Option(help="Number of windows that decode at once.")] = 16,
    text_field: options.TextField = "text",
    encoding: options.Encoding = "utf-8",
    seed: options.Seed = 0,
    loading: groups.Loading,
    mesh: options.Mesh = None,
    common: groups.Common,
) -> None:
    """Compare conversion, eviction and quantisation at equal bytes. Rerun the command to resume.

    Example: kvlab frontier --model HuggingFaceTB/SmolLM2-135M-Instruct --out runs/frontier
    """
    numbers = options.parse_floats("--ratios", ratios)
    from kvlab.eval.frontier.pipeline import DEFAULT_METHODS

    result = kvlab.frontier(
        loading.load(model, mesh),
        options.one_or_several(data),
        out=out,
        methods=DEFAULT_METHODS if methods is None else methods,
        ratios=numbers,
        context=context,
        max_tokens=max_tokens,
        extrapolate=extrapolate,
        calibration_data=options.one_or_several(calibration_data),
        predictor=predictor,
        recall=recall,
        problems=problems,
        samples=samples,
        max_new_tokens=max_new_tokens,
        speed=speed,
        batch_size=batch_size,
        text_field=text_field,
        encoding=encoding,
        seed=seed,
        model_name=loading.pinned(model),
        extra_flags=_repeated_flags(loading, common),
    )
    if common.json:
        print_json(result)
        return
    headings, *rows = result.table()
    print_table(headings, rows)
    print("* is on the frontier. Intervals are 95%.")
    print(*(f"Not scored: {x}" for x in result.skipped), *result.advice, sep="\n")
    print(f"Report, with the command for each point: {result.report}")


def _repeated_flags(loading: groups.Loading, common: groups.Common) -> list[str]:
    """Returns the given flags that change a perplexity, other than the dtype and revision."""
    flags = [word for module in common.plugins or () for word in ("--plugin", module)]
    flags += ["--tokenizer", loading.tokenizer] if loading.tokenizer else []
    if loading.add_bos_token is not None:
        flags.append("--add-bos-token" if loading.add_bos_token else "--no-add-bos-token")
    return flags
