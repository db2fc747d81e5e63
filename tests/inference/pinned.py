"""Decodes a grid of variant, policy and cache dtype, so that a change of any result shows.

`python -m tests.inference.pinned` records the results anew, for a change that means to alter them.
"""

import json
from pathlib import Path

import kvlab
from tests.support import random_model, random_tokens, small_config

RECORDED = Path(__file__).with_name("pinned.json")
SAMPLED = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 7}
WINDOWED = {"attention": "gqa", "window_size": 12, "window_layers": [0]}
PROMPTS = [x[:n].tolist() for x, n in zip(random_tokens(3, 60), (60, 41, 52), strict=True)]

# The model's settings, the policy, the cache dtype, and other arguments of `generate`.
CASES = {
    "mha-full-sampled": ({"attention": "mha"}, None, None, SAMPLED),
    "mqa-streaming-k8v4": ({"attention": "mqa"}, kvlab.StreamingLLM(budget=24), "k8v4", {}),
    "gqa-h2o-int8-top-k": ({"attention": "gqa"}, kvlab.H2O(budget=0.4), "int8", {"top_k": 5}),
    "mla-snapkv-chunks": (
        {"attention": "mla"},
        kvlab.SnapKV(budget=24),
        None,
        {"prefill_chunk": 16},
    ),
    "lrkv-tova-int4": ({"attention": "lrkv"}, kvlab.TOVA(budget=44), "int4", {}),
    "hybrid-rkv": ({"attention": ["kda", "gqa"]}, kvlab.RKV(budget=24), "bfloat16", {}),
    "window-keydiff-document": (
        WINDOWED,
        kvlab.KeyDiff(budget=0.5),
        None,
        {"document": PROMPTS[0]},
    ),
}


def results(settings, policy, cache_dtype, options):
    model = random_model(small_config(**settings))
    found = kvlab.generate(
        model,
        PROMPTS,
        policy=policy,
        cache_dtype=cache_dtype,
        max_new_tokens=[6, 10, 8],
        batch_size=2,
        logprobs=True,
        ignore_eos=True,
        **options,
    )
    return {
        "tokens": [x.tokens for x in found.outputs],
        "logprobs": [x for output in found.outputs for x in output.logprobs],
        "kept_share": [" ".join(f"{y:.3g}" for y in x.kept_share or ()) for x in found.outputs],
        "cache_bytes": found.cache_bytes,
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(results(*case))}" for name, case in CASES.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
