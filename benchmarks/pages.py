"""Measures everything on one page of docs/results, with that page's settings.

    python -m benchmarks.pages frontier [--data FOLDER] [--out OUT]

It writes each step's command, hardware and tables to OUT/PAGE.md, with the figures beside it. The
same command resumes, and pages in the same OUT share their texts and their scorer. A finished step
is not run again, so give a new OUT after changing the code. Run timed steps on an idle machine.
"""

from pathlib import Path

from benchmarks.common import public_texts
from benchmarks.common.flags import Parser
from benchmarks.common.steps import Step, run_page
from kvlab.errors import KvlabError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = "texts/prose.jsonl texts/code.jsonl texts/maths.jsonl"
QUALITY, SPEED = "python -m benchmarks.quality", "python -m benchmarks.speed"

SCORER = Step("scorer", f"kvlab train-policy --model {SMOL} --out scorer")
FRONTIER = Step(
    "frontier",
    f"kvlab frontier --model {SMOL} --data texts/prose.jsonl --data texts/code.jsonl "
    "--data texts/maths.jsonl --context 2048 --max-tokens 12288 --questions 96 --no-speed "
    "--predictor scorer --out frontier --methods learned+lean4@16,streaming@16,"
    "h2o+lean4@16,kvzip+lean4@16,retrieval:full_cache_dtype=int8+lean3@100,"
    "learned+lean4@32",
    reads=[SCORER],
)

PAGES: dict[str, list[Step]] = {
    "frontier": [
        SCORER,
        FRONTIER,
        Step(
            "chart",
            f"{QUALITY}.frontier_chart frontier/results.csv --out frontier/chart.png "
            "--title 'SmolLM2-135M reading 2,048 tokens, with 95% intervals'",
            {"frontier.png": "frontier/chart.png"},
            reads=[FRONTIER],
        ),
    ],
    "retention": [
        SCORER,
        Step(
            "policies",
            f"{QUALITY}.cache_kl {SMOL} {TEXTS} --context 512 --windows 2 --out policies.json "
            "--predictor scorer --ratio 8 --methods learned streaming h2o snapkv rkv random tova",
            reads=[SCORER],
        ),
    ],
    "quantisation": [
        Step(
            "cache-dtypes",
            f"{QUALITY}.cache_kl {SMOL} {TEXTS} --windows 2 --out cache_kl.json "
            "--methods int8 k8v4 int4 --peers quanto-4 hqq-8 --peer-windows 1",
        ),
    ],
    "weights": [
        Step(
            "weight-kl",
            f"{QUALITY}.weight_kl {SMOL} {TEXTS} --windows 1 "
            "--dtypes int8 int4 --out weight_kl.json",
        ),
        Step("weight-step", f"{QUALITY}.weight_kl {SMOL} --speed 1 16 --out weight_step.json"),
    ],
    "dynts": [
        Step(
            "reasoning",
            f"{QUALITY}.reasoning --data DATA/math --out reasoning",
            {"retention.png": "reasoning/retention.png"},
        ),
    ],
    "attention": [
        Step(
            "diversity",
            f"{QUALITY}.head_diversity texts/addresses --layers 4 --head-dim 32 --context 128 "
            "--rows 16 --steps 700 --out diversity",
            {"diversity.png": "diversity/diversity.png"},
        ),
        Step(
            "long-context",
            f"{SPEED}.long_context --hybrids kimi-linear --contexts 4096 65536 1048576 "
            "--out long-context",
            {"long-context.png": "long-context/long_context.png"},
        ),
    ],
    "compression": [
        Step(
            "conversions",
            f"{QUALITY}.compression {GPT2} {TEXTS} --data texts/speeches.jsonl --ratios 0.5 "
            "--methods greedy mla gqa --context 256 --windows 2 --calibration-tokens 4096 "
            "--out compression",
        ),
    ],
    "two-caches": [
        Step(
            "speculative",
            f"{SPEED}.speculative {SMOL} texts/prose.jsonl --parts long --rows 2 --long 2048 "
            "--answer 64 --out speculative",
        ),
        *(
            Step(
                f"retrieval-{name}",
                f"{QUALITY}.retrieval {SMOL} texts/prose.jsonl --lengths 2048 --documents 6 "
                f"--methods retrieval+int8 {flag}--out retrieval-{name}",
            )
            for name, flag in {"started": "", "chat": "--chat "}.items()
        ),
    ],
    "experts": [
        Step(
            "experts",
            f"{SPEED}.expert_cache {GRANITE} --translation texts/addresses "
            "--summarisation texts/addresses --train-prompts 8 --test-prompts 16 --new-tokens 16 "
            "--batches 4 8 16 --untimed --out experts",
            {"experts.png": "experts/experts.png"},
        ),
    ],
    "speed": [
        SCORER,
        Step(
            "transformers",
            f"{SPEED}.against_transformers {SMOL} --batches 1 8 --contexts 512 2048 "
            "--train-tokens 128 --out speed",
        ),
        Step(
            "policy-step",
            f"{SPEED}.policy_speed {SMOL} --predictor scorer --context 2048 --budget 124 "
            "--methods streaming learned+lean4@430 int8 int4 --out speed",
            reads=[SCORER],
        ),
        Step(
            "answers",
            f"{SPEED}.end_to_end {SMOL} --predictor scorer --parts answers --out speed",
            reads=[SCORER],
        ),
        Step("serving", f"{SPEED}.serving {SMOL} --only throughput --answer 32 --out speed"),
    ],
    "pretrained": [
        Step(f"agreement-{name}", f"{QUALITY}.agreement {model} texts/speech.txt --max-tokens 1024")
        for name, model in {"gpt2": GPT2, "smollm2": SMOL}.items()
    ],
}


def main() -> None:
    parser = Parser(f"{__doc__}\n{public_texts.__doc__}")
    parser.add_argument("page", choices=PAGES)
    parser.add_argument("--data", type=Path, default="data", help="Default: %(default)s.")
    parser.add_argument("--out", type=Path, default="runs/results", help="Default: %(default)s.")
    parser.add_argument("--only", nargs="+", default=[], metavar="STEP", help="Runs these alone.")
    args = parser.parse_args()
    try:
        report = run_page(args.page, PAGES[args.page], args.data, args.out, args.only)
    except KvlabError as error:
        raise SystemExit(str(error)) from None
    print(f"The page's tables are in {report}.")


if __name__ == "__main__":
    main()
