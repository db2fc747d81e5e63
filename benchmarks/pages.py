"""Measures everything on one page of docs/results, with that page's settings.

    python -m benchmarks.pages frontier --data FOLDER --out runs/results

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

PAGES: dict[str, list[Step]] = {
    "frontier": [
        SCORER,
        Step(
            "frontier",
            f"kvlab frontier --model {SMOL} --data texts/prose.jsonl --data texts/code.jsonl "
            "--data texts/maths.jsonl --context 2048 --max-tokens 12288 --questions 96 --no-speed "
            "--predictor scorer --out frontier --methods learned+lean4@16,streaming@16,"
            "h2o+lean4@16,kvzip+lean4@16,retrieval:full_cache_dtype=int8+lean3@100,"
            "learned+lean4@32,learned+lean4@8,streaming@8,streaming@32,snapkv+lean4@16",
            {"frontier.png": "frontier/frontier.png"},
        ),
    ],
}


def main() -> None:
    parser = Parser(f"{__doc__}\n{public_texts.__doc__}")
    parser.add_argument("page", choices=PAGES)
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[], metavar="STEP", help="Runs these alone.")
    args = parser.parse_args()
    try:
        report = run_page(args.page, PAGES[args.page], args.data, args.out, args.only)
    except KvlabError as error:
        raise SystemExit(str(error)) from None
    print(f"The page's tables are in {report}.")


if __name__ == "__main__":
    main()
