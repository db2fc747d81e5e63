"""SHIM"""

from kvlab.parallel.mesh import defaults_to_ambient_mesh  # noqa: F401
