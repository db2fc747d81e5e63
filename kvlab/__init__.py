"""Language models that decode in less memory.

`__init__.pyi` lists the public names. Each is imported at its first use, so that `kvlab --help` is
fast and the kernels need only JAX.
"""

import importlib.util

__version__ = "0.1.0"

# The kernels and their tests also run on an accelerator's bare image, which has only JAX and NumPy.
if importlib.util.find_spec("lazy_loader"):
    import lazy_loader

    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
