"""SHIM"""

from kvlab.eval.frontier.solving import peak_bytes, sized_as_bf16  # noqa: F401
from kvlab.eval.frontier.solving import with_largest_budget as within  # noqa: F401
