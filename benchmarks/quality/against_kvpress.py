"""Compares the prompt tokens that six policies keep in kvlab and in NVIDIA's kvpress.

    python -m benchmarks.quality.against_kvpress MODEL speech.txt

Without kvpress, only kvlab's side runs.
"""

import contextlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.kernels.peers import installed
from kvlab.inference.turns import encode_document
from kvlab.model.decoder import Decoder
from kvlab.retention import Policy

WINDOW, POOLING, SINKS = 32, 5, 4  # the papers' settings


def kvlab_positions(model: Decoder, tokens: np.ndarray, policy: Policy, kept: int) -> np.ndarray:
    """Returns the positions that kvlab keeps after the prefill, as [layer, head, slot]."""
    empty = model.init_cache(1, len(tokens), policy=policy)
    _, cache = kvlab.prefill(model, jnp.asarray(tokens)[None], empty)
    return np.array([layer.token_positions[0, :, :kept] for layer in cache.layers])


def kvpress_positions(name: str, tokens: np.ndarray, kept: int) -> dict[str, np.ndarray]:
    """Returns the positions that kvpress keeps under each policy, as [layer, head, slot].

    kvpress does not record positions, so each kept key is matched to the nearest in a full cache.
    """
    import kvpress
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def cached_keys(press: Any) -> Any:
        cache = transformers.DynamicCache()
        with torch.inference_mode(), press(model) if press else contextlib.nullcontext():
            model(torch.tensor(tokens[None]).long(), past_key_values=cache)
        return torch.stack([layer.keys[0] for layer in cache.layers])

    every_key, ratio = cached_keys(None), 1 - kept / len(tokens)
    presses = {
        "snapkv": kvpress.SnapKVPress(ratio, WINDOW, POOLING),
        "streaming": kvpress.StreamingLLMPress(ratio, SINKS),
        "tova": kvpress.TOVAPress(ratio),
        "keydiff": kvpress.KeyDiffPress(ratio),
        "expected-attention": kvpress.ExpectedAttentionPress(ratio),
    }
    return {
        policy: torch.cdist(cached_keys(press), every_key).argmin(dim=-1).numpy()
        for policy, press in presses.items()
    }


def kvzip_agreement(name: str, model: Decoder, text: str, kept: int) -> str:
    """Compares KVzip's scores for a text in the chat template, and each head's best by them."""
    import kvpress
    import torch
    import transformers

    tokens = encode_document(model, text, [], raw=False)[0]
    policy = kvlab.KVzip(budget=len(tokens) + 1, allocation="uniform", piece=len(tokens) // 2)
    cache = kvlab.read_document(model, tokens, policy=policy)
    own = np.array([x.stats["rating"][0, :, 0, SINKS : len(tokens)] for x in cache.layers])

    class Press(kvpress.KVzipPress):
        def compress_post(self, _: Any) -> None:
            self.found = self.score_val[:, 0, :, SINKS:].numpy().copy()

    peer, press = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        Press(0.5, chunk_size=policy.piece),
    )
    with torch.inference_mode(), press(peer):
        ids = torch.tensor(tokens[None]).long()
        peer.model(input_ids=ids, past_key_values=transformers.DynamicCache())
    mine, theirs = (np.argsort(-x)[..., :kept] for x in (own, press.found))
    shared = (mine[..., None] == theirs[..., None, :]).any(axis=-1)
    return (
        f"kvzip: scores differ by {np.abs(own - press.found).max():.1e} at most, and "
        f"{shared.sum():,} of {shared.size:,} best slots are the same"
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_size("--length", 512, "Tokens in the prompt.")
    parser.add_size("--kept", 128, "Tokens that stay in the KV cache.")
    args = parser.parse_args()
    model = kvlab.load(args.model, "float32")
    tokens = model.require_tokenizer().encode(args.text.read_text("utf-8"))[: args.length]
    if not WINDOW < args.kept < len(tokens):
        parser.error(f"--kept must be above {WINDOW} and below the prompt's {len(tokens)} tokens")
    expected = kvpress_positions(args.model, tokens, args.kept) if installed("kvpress") else {}
    budget = args.kept + 1  # kvlab's budget also counts the next token
    for policy in (
        kvlab.SnapKV(budget=budget, window=WINDOW, interval=1),
        kvlab.StreamingLLM(budget=budget),
        kvlab.TOVA(budget=budget, interval=1),
        kvlab.KeyDiff(budget=budget, interval=1),
        kvlab.ExpectedAttention(budget=budget, interval=1),
    ):
        kept = kvlab_positions(model, tokens, policy, args.kept)
        distinct = len(np.unique(kept))
        print(f"{policy.name}: kvlab keeps {kept.size:,} slots, at {distinct} distinct positions")
        if expected:
            shared = (kept[..., None] == expected[policy.name][..., None, :]).any(axis=-1)
            print(f"{policy.name}: {shared.sum():,} of {shared.size:,} kept slots are the same")
    if expected:
        text = model.require_tokenizer().decode(tokens.tolist())
        print(kvzip_agreement(args.model, model, text, args.kept))


if __name__ == "__main__":
    main()
