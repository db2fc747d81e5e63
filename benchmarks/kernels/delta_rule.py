"""KDA against tokamax's `xla_chunked`, and against itself at a tenth of the length.

pip install tokamax==0.0.17  # in an environment of its own, with Python 3.12
python -m benchmarks.kernels.delta_rule --out FOLDER
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from tokamax._src.ops.kda.api import kimi_delta_attention

from benchmarks.common.ratios import draw, out_folder
from benchmarks.common.results import Results
from benchmarks.common.timing import in_turns, require_agreement
from kvlab.kernels_pallas import cases, gated_delta_rule

HEADS, BOUND = 4, -5.0


def ours(q: Array, k: Array, v: Array, gate: Array, beta: Array) -> Any:
    """The peer takes only this bounded gate, and applies it itself."""
    return gated_delta_rule(q, k, v, BOUND * jax.nn.sigmoid(gate), beta)[0]


def ours_at_any_decay(q: Array, k: Array, v: Array, gate: Array, beta: Array) -> Any:
    """One token in each 64 wipes the state, which the quick path for mild decay cannot take."""
    wipe = jnp.where(jnp.arange(q.shape[1]) % 64 == 0, -100, 0)[:, None, None]
    return gated_delta_rule(q, k, v, BOUND * jax.nn.sigmoid(gate) + wipe, beta)[0]


def theirs(*inputs: Array) -> Any:
    options = {"use_gate_in_kernel": True, "lower_bound": BOUND, "implementation": "xla_chunked"}
    return kimi_delta_attention(*inputs, a_log=jnp.zeros(HEADS), **options)[0]


def work(function: Any, time: int, backward: bool) -> Any:
    """Each gets its inputs in its own layout."""
    q, k, v, g, beta, _ = jax.jit(cases.delta_rule(1, time, HEADS, dtype="float32").inputs)()
    inputs = [q, k, v, jax.scipy.special.logit(g / BOUND), beta]
    inputs = [jnp.moveaxis(x, 2, 0) for x in inputs] if function is theirs else inputs
    run = functools.partial(cases.with_gradients, function) if backward else function
    return functools.partial(jax.jit(run), *inputs)


def against_peer(time: int, backward: bool) -> dict[str, Any]:
    mine, peer = work(ours, time, backward), work(theirs, time, backward)
    error = require_agreement(jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), mine()), peer(), 1e-3)
    general = work(ours_at_any_decay, time, backward)
    contenders = {"kvlab": mine, "kvlab at any decay": general, "tokamax": peer}
    return {"seconds": in_turns(contenders, rounds=9), "difference": error}


def ten_times() -> dict[str, Any]:
    return {
        "seconds_by_length": in_turns({f"{n} tokens": work(ours, n, False) for n in (2048, 20480)})
    }


def main() -> None:
    results = Results(out_folder(__doc__) / "delta_rule.json", {}, ["tokamax"])
    for time in (2048, 16384):
        for backward in (False, True):
            name = f"KDA, {time:,} tokens" + ", with backward" * backward
            results.get(name, functools.partial(against_peer, time, backward))
    results.get("Ten times the tokens", ten_times)
    draw(results)


if __name__ == "__main__":
    main()
