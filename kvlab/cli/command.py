"""The base class of all commands, which validates flags and explains out-of-memory errors."""

from typing import Any

from typer.core import TyperCommand

from kvlab.configs.limits import ambiguous_count, check_limit
from kvlab.errors import KvlabError, advice, command_flags


class Command(TyperCommand):
    """A command that refuses repeated flags and counts above their limits.

    While it runs, it publishes its flags, so that error messages suggest only flags that it has.
    """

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
            from kvlab.kernels_pallas.vmem import on_chip_advice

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
