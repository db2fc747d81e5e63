"""Times Kimi Delta Attention (KDA) against tokamax's `xla_chunked`, and at ten times the length.

    pip install tokamax==0.0.17  # in an environment of its own, with Python 3.12
    python -m benchmarks.kernels.delta_rule --out FOLDER

Without tokamax, only kvlab's implementation is timed.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.common.flags import Parser
from benchmarks.common.ratios import draw
from benchmarks.common.results import Results
from benchmarks.common.timing import require_agreement, time_interleaved
from benchmarks.kernels import cases
from benchmarks.kernels.peers import installed
from kvlab.kernels_pallas import gated_delta_rule
from kvlab.kernels_pallas.checks import with_gradients

HEADS, BOUND = 4, -5.0


def kvlab_kda(q: Array, k: Array, v: Array, gate: Array, beta: Array) -> Any:
    """Runs kvlab's KDA with the bounded gate that tokamax applies inside its kernel."""
    return gated_delta_rule(q, k, v, BOUND * jax.nn.sigmoid(gate), beta)[0]


def kvlab_kda_at_any_decay(q: Array, k: Array, v: Array, gate: Array, beta: Array) -> Any:
    """Runs kvlab's general path: every 64th token resets the state, which the fast path cannot."""
    wipe = jnp.where(jnp.arange(q.shape[1]) % 64 == 0, -100, 0)[:, None, None]
    return gated_delta_rule(q, k, v, BOUND * jax.nn.sigmoid(gate) + wipe, beta)[0]


def tokamax_kda(*inputs: Array) -> Any:
    from tokamax._src.ops.kda.api import kimi_delta_attention

    options = {"use_gate_in_kernel": True, "lower_bound": BOUND, "implementation": "xla_chunked"}
    return kimi_delta_attention(*inputs, a_log=jnp.zeros(HEADS), **options)[0]


def work(function: Any, time: int, backward: bool) -> Any:
    """Returns a jitted call of `function`, on inputs in the layout that its library expects."""
    q, k, v, g, beta, _ = jax.jit(cases.delta_rule(1, time, HEADS, dtype="float32").inputs)()
    inputs = [q, k, v, jax.scipy.special.logit(g / BOUND), beta]
    inputs = [jnp.moveaxis(x, 2, 0) for x in inputs] if function is tokamax_kda else inputs
    run = functools.partial(with_gradients, function) if backward else function
    return functools.partial(jax.jit(run), *inputs)


def compare(time: int, backward: bool, with_tokamax: bool) -> dict[str, Any]:
    """Times kvlab's two paths, and tokamax once its outputs are seen to agree with kvlab's."""
    contenders = {
        "kvlab": work(kvlab_kda, time, backward),
        "kvlab at any decay": work(kvlab_kda_at_any_decay, time, backward),
    }
    row = {}
    if with_tokamax:
        contenders["tokamax"] = work(tokamax_kda, time, backward)
        heads_first = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), contenders["kvlab"]())
        row["difference"] = require_agreement(heads_first, contenders["tokamax"](), 1e-3)
    return {"seconds": time_interleaved(contenders, rounds=9)} | row


def length_scaling(time: int) -> dict[str, Any]:
    """Times the forward pass at this length and at ten times this length."""
    runs = {f"{n} tokens": work(kvlab_kda, n, False) for n in (time, 10 * time)}
    return {"seconds_by_length": time_interleaved(runs)}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_size("--lengths", [2048, 16384], "Sequence lengths in tokens.")
    args = parser.parse_args()
    peers = ["tokamax"] if installed("tokamax") else []
    results = Results(args.out / "delta_rule.json", parser.changed_sizes(args), peers)
    for time in args.lengths:
        for backward in (False, True):
            name = f"KDA, {time:,} tokens" + ", with backward" * backward
            results.get(name, functools.partial(compare, time, backward, bool(peers)))
    results.get("Ten times the tokens", functools.partial(length_scaling, args.lengths[0]))
    draw(results)


if __name__ == "__main__":
    main()
