"""Imports the user's own modules, which register attention variants, policies and formats."""

import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from kvlab.errors import KvlabError


def import_plugins(modules: Iterable[str] | None) -> None:
    """Imports each plugin, given as a module name or as the path of a .py file."""
    for module in modules or ():
        # An installed command does not look in the working folder, where a user's file lies.
        folder, name = os.path.split(module.removesuffix(".py"))
        sys.path.append(str(Path(folder).resolve()))
        try:
            importlib.import_module(name)
        except (ModuleNotFoundError, ValueError) as error:
            raise KvlabError(
                f"Cannot import the plugin {module!r}: {error}. Give a module's name or a .py file."
            ) from error
