"""Counts the kernel launches and operations of one layer's decode step, compiled for an H100.

    python -m benchmarks.kernels.launches

It compares `learned` with int8, at a budget of 4,096 tokens, with the full cache of 32,768. The
layer has Llama 3 8B's shapes, and its counts are those of two layers less those of one. These are
counts, not times. They need JAX's CUDA plugin and ptxas, but no GPU.
"""

import collections
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import kvlab
from benchmarks.common.flags import Parser
from benchmarks.kernels import saving
from benchmarks.kernels.compiling import compile_for
from kvlab.inference.step import step
from kvlab.model.building import abstract_model, for_inference
from kvlab.model.cache import empty_cache
from kvlab.model.cache_spec import CacheSpec
from kvlab.retention.policies.scorer import save_scorer

BATCH, CONTEXT, BUDGET = 8, 32768, 4096
_ON_A_GPU = jax.sharding.AbstractMesh(
    (), (), abstract_device=jax.sharding.AbstractDevice("NVIDIA H100", 1, "cuda")
)
# These opcodes only name or arrange values, or call a computation that is counted itself.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "while",
    "conditional",
    "call",
}


def opcodes(program: str) -> tuple[collections.Counter, collections.Counter]:
    """Returns the launches and all operations, fused ones included, of a compiled program."""
    launches, operations = collections.Counter[str](), collections.Counter[str]()
    inlined = set(re.findall(r"(?:calls|to_apply)=(%[\w.-]+)", re.sub(r".* call\(.*", "", program)))
    for name, body in re.findall(r"(?ms)^(?:ENTRY )?(%[\w.-]+) [^\n]*\{$(.*?)^\}", program):
        found = [
            x for x in re.findall(r"(?m)^[^=\n]+ = .*? ([a-z][\w-]*)\(", body) if x not in _FREE
        ]
        operations.update(x for x in found if x != "fusion")
        launches.update([] if name in inlined else found)
    return launches, operations


def compiled_step(layers: int, is_learned: bool) -> str:
    config = saving.llama("8B", 1, num_layers=layers, vocab_size=512, dtype="bfloat16")
    shapes = jax.eval_shape(for_inference, abstract_model(config))
    model = jax.tree.map(jnp.zeros_like, shapes)  # a scorer is tied to a hash of the weights
    with tempfile.TemporaryDirectory() as folder:
        spec = CacheSpec.of(model)
        if is_learned:
            save_scorer(saving.random_scorer(model), Path(folder))
            spec = CacheSpec.of(model, kvlab.Learned(budget=BUDGET, predictor=folder), "int8")
        capacities = np.minimum(spec.budgets(np.array([CONTEXT]))[0], CONTEXT)
        with jax.sharding.use_abstract_mesh(
            _ON_A_GPU
        ):  # a CPU would store the cache in another dtype
            cache = jax.eval_shape(lambda x: empty_cache(x, spec, BATCH, capacities), model)
        token = jax.ShapeDtypeStruct((BATCH, 1), np.int32)
        return compile_for("H100", step, model, cache, token, donate=1).as_text()


def main() -> None:
    Parser(__doc__).parse_args()
    print("| Cache | Launches | Operations |\n|---|---|---|")
    for name, is_learned in (("Full, bfloat16", False), ("`learned`, int8", True)):
        one, two = (opcodes(compiled_step(layers, is_learned)) for layers in (1, 2))
        launches, operations = (y.total() - x.total() for x, y in zip(one, two, strict=True))
        print(f"| {name} | {launches} | {operations:,} |")


if __name__ == "__main__":
    main()
