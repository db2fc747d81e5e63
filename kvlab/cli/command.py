"""Declares commands. Each lists its flags once, and passes them on to a function of `kvlab`."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from types import SimpleNamespace
from typing import Any

from typer import Argument, Option
from typer.core import TyperCommand

from kvlab.cli.output import print_json
from kvlab.configs.limits import ambiguous_count, check_limit
from kvlab.configs.plugins import import_plugins
from kvlab.errors import KvlabError, advice, command_flags

REQUIRED = ...  # as a flag's default


@dataclass(frozen=True)
class Flag:
    """An option such as "--top-k" or "--speed/--no-speed", or a positional one such as "trace"."""

    spelling: str
    kind: Any  # list[str] makes it repeatable
    help: str
    default: Any = None
    _: KW_ONLY
    parse: Callable[[Any], Any] | None = None  # checks or converts any value but None
    metavar: str | None = None
    argument: str | None = None  # its name in Python, if that differs from the spelling
    before_others: Callable[..., None] | None = None  # a Typer callback, which may set defaults

    @property
    def name(self) -> str:
        return self.argument or self.spelling.split("/")[0].lstrip("-").replace("-", "_")

    def but(self, **changes: Any) -> "Flag":
        """Returns the flag as one command has it, for example with another default."""
        return replace(self, **changes)

    def parameter(self, heading: str) -> inspect.Parameter:
        """Returns the function parameter from which Typer builds this flag."""
        shown: Any = {"help": self.help, "metavar": self.metavar, "rich_help_panel": heading}
        if self.before_others:
            shown |= {"callback": self.before_others, "is_eager": True}
        if self.spelling.startswith("--"):
            declared = Option(self.default, self.spelling, **shown)
        else:
            declared = Argument(self.default, **shown)
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=declared)


class Values(SimpleNamespace):
    """The values of a command's flags, as attributes.

    A command takes those that it handles itself, and passes the rest on to its function.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(**values)
        self._rest = dict(values)

    def take(self, *flags: Flag) -> dict[str, Any]:
        """Leaves `flags` out of `rest`, and returns the values that are not their defaults."""
        for flag in flags:
            self._rest.pop(flag.name, None)
        values = ((flag, getattr(self, flag.name, flag.default)) for flag in flags)
        return {flag.name: value for flag, value in values if value is not flag.default}

    def rest(self, **changes: Any) -> dict[str, Any]:
        """Returns the flags not taken, with `changes`. None leaves the function's own default."""
        return {name: x for name, x in (self._rest | changes).items() if x is not None}


JSON = Flag("--json", bool, "Print the result as one JSON object.", False)
PLUGINS = Flag(
    "--plugin",
    list[str],
    "Import a module that registers attention variants, eviction policies or cache formats. "
    "Repeatable.",
    metavar="MODULE",
    argument="plugins",
)


def command(
    show: Callable[[Any, Values], None], **sections: Sequence[Flag]
) -> Callable[[Callable[[Values], Any]], Callable[..., None]]:
    """Makes a Typer command of a function that takes the flags' `Values` and returns a result.

    Every command also has --plugin and --json. Without --json, `show` prints the result.
    `sections` lists the flags under their headings in --help.
    """
    sections |= {"output": [*sections.get("output", ()), JSON], "other": [PLUGINS]}
    flags = [flag for section in sections.values() for flag in section]

    def decorate(function: Callable[[Values], Any]) -> Callable[..., None]:
        def run(**given: Any) -> None:
            import_plugins(given["plugins"])  # first, since other flags name what they register
            for flag in flags:
                if flag.parse and given[flag.name] is not None:
                    given[flag.name] = flag.parse(given[flag.name])
            values = Values(given)
            values.take(JSON, PLUGINS)
            result = function(values)
            if values.json:
                print_json(result)
            else:
                show(result, values)

        parameters = [x.parameter(heading) for heading in sections for x in sections[heading]]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {flag.name: flag.kind | None for flag in flags}
        run.__name__, run.__doc__ = function.__name__, function.__doc__
        return run

    return decorate


class Command(TyperCommand):
    """A command that refuses repeated flags and counts above their limits.

    While it runs, it publishes its flags, so that error messages suggest only flags that it has.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the flags in --help under their headings."""
        sections = defaultdict(list)
        for flag in self.get_params(ctx):
            heading = getattr(flag, "rich_help_panel", None) or "other"
            sections[heading].append(flag.get_help_record(ctx))
        for heading, rows in sections.items():
            with formatter.section(heading.capitalize()):
                formatter.write_dl(rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for flag in self.params:
            if given.count(flag) > 1 and not flag.multiple:  # the parser would keep the last
                name = " or ".join([*flag.opts, *flag.secondary_opts])
                lists = "commas" in (getattr(flag, "help", None) or "")
                remedy = "Give it once" + ", with commas between the values" * lists
                raise KvlabError(f"{name} is given more than once. {remedy}.")
        rest = super().parse_args(ctx, args)
        typed = {**(ctx.default_map or {}), **typed}
        for flag in self.params:
            if isinstance(count := ctx.params.get(flag.name), int):
                check_limit(flag.opts[0], count)
                if ambiguity := ambiguous_count(str(typed.get(str(flag.name)))):
                    raise KvlabError(f"{flag.opts[0]} {ambiguity}. Write it without the point.")
        return rest

    def invoke(self, ctx: Any) -> Any:
        names = (name for flag in self.params for name in (*flag.opts, *flag.secondary_opts))
        previous = command_flags.set(frozenset(names))
        try:
            return super().invoke(ctx)
        except RuntimeError as error:
            from kvlab.kernels_pallas.blocks import on_chip_advice

            on_chip, signs = on_chip_advice(error), ("RESOURCE_EXHAUSTED", "Out of memory")
            if not (on_chip or any(sign in str(error) for sign in signs)):
                raise
            remedy = on_chip or advice(
                "lower --batch-size",
                "use shorter sequences",
                "use --dtype bfloat16",
                "use a --mesh",
            )
            raise KvlabError(f"{str(error).splitlines()[0]} {remedy}") from error
        finally:
            command_flags.reset(previous)
