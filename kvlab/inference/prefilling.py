"""TEMPORARY"""

from typing import Any

from kvlab.inference.runner import Runner
from kvlab.inference.runner import filled_bound as filled_bound


def decoding_capacity(start: Any, *arguments: Any) -> Any:
    return Runner(None, start.spec).decoding_capacity(*arguments)  # type: ignore[arg-type]


def read_prompts(
    model: Any, prompts: Any, start: Any, capacity: Any, chunk: Any = None, forward: Any = None
) -> Any:
    return Runner(model, start.spec, forward, chunk).prefill(prompts, capacity)
