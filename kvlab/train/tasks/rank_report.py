"""SHIM"""

from kvlab.train.tasks.ranks import write_rank_plot  # noqa: F401
