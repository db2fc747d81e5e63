"""`kvlab devices`: lists the devices and the kernels chosen for them."""

import sys
from collections import Counter
from typing import Any

from typer import Exit

import kvlab
from kvlab.cli import flags, inputs
from kvlab.cli.command import Flag, Values, command
from kvlab.cli.output import print_json


def _show_devices(result: Any, values: Values) -> None:
    print(f"{result.platform}: {result.device_count} x {result.device_kind}, {result.dtype}")
    print(*(f"{x} {y}" for x, y in {"jax": result.jax, **result.versions}.items()), sep=", ")
    for name, status in result.operations.items():
        print(f"{name}: {status.implementation} ({status.reason})")
        if values.check:
            error = "" if status.error is None else f", relative error {status.error:.1e}"
            print(f"  {'passed' if status.passed else f'FAILED: {status.failure}'}{error}")
            print(f"  on: {'; '.join(status.cases)}")
        for line, count in _stored_verdicts(result, name).items():
            print(f"  {line} ({count} {'class' if count == 1 else 'classes'} of call)")


def _stored_verdicts(result: Any, operation: str) -> Counter[str]:
    """Counts the operation's checks at first use, by back end and outcome."""
    return Counter(
        f"{x.backend}{', interpreted' * x.interpreted}{', with gradients' * x.gradient}: "
        + (f"FAILED its check, as {x.failure}" if x.failure else "passed its check against XLA")
        for x in result.verdicts
        if x.operation == operation
    )


@command(
    _show_devices,
    kernels=[Flag("--check", bool, "Check each kernel now, and renew the stored verdicts.", False)],
    devices=flags.HOSTS,
)
def devices(values: Values) -> Any:
    """Show the devices, library versions, and which kernel each operation uses and why.

    Example: kvlab devices --check
    """
    inputs.join_hosts(values)
    result = kvlab.devices(**values.rest())
    if failed := [name for name, status in result.operations.items() if status.passed is False]:
        if values.json:
            print_json(result)
        else:
            _show_devices(result, values)
        remedy = "KVLAB_KERNELS=xla runs without any kernel. Please report this output."
        print(f"Error: {', '.join(failed)} failed on this device. {remedy}", file=sys.stderr)
        raise Exit(1)
    return result
