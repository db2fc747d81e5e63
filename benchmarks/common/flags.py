"""Command-line flags that the benchmarks share."""

import argparse
from typing import Any


class Parser(argparse.ArgumentParser):
    """An argument parser whose help shows the module's docstring as it is written."""

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self._sizes: list[argparse.Action] = []

    def add_size(self, flag: str, default: Any, meaning: str, **options: Any) -> None:
        """Adds a flag that sets how much work is done. A list as the default takes several."""
        several = isinstance(default, list)
        options = {"type": type(default[0] if several else default)} | options
        options |= {"nargs": options.get("nargs", "+")} if several else {}
        text = f"{meaning} Default: %(default)s."
        self._sizes.append(self.add_argument(flag, default=default, help=text, **options))

    def changed_sizes(self, args: argparse.Namespace) -> dict[str, Any]:
        """Returns the sizes that differ from their defaults, to be stored with the results.

        Defaults are left out so that a results file which does not list them still resumes.
        """
        given = {size.dest: (getattr(args, size.dest), size.default) for size in self._sizes}
        return {name: value for name, (value, default) in given.items() if value != default}
