"""`kvlab devices`: lists the devices and the kernels chosen for them."""

import sys
from collections import Counter
from typing import Annotated, Any

from typer import Exit, Option

import kvlab
from kvlab.cli import groups
from kvlab.cli.output import print_json


def devices(
    *,
    check: Annotated[
        bool, Option("--check", help="Check each kernel now, and renew the stored verdicts.")
    ] = False,
    hosts: groups.Hosts,
    common: groups.Common,
) -> None:
    """Show the devices, library versions, and which kernel each operation uses and why.

    Example: kvlab devices --check
    """
    hosts.join()
    result = kvlab.devices(check=check)
    if common.json:
        print_json(result)
    else:
        print(f"{result.platform}: {result.device_count} x {result.device_kind}, {result.dtype}")
        print(*(f"{x} {y}" for x, y in {"jax": result.jax, **result.versions}.items()), sep=", ")
        for name, status in result.operations.items():
            print(f"{name}: {status.implementation} ({status.reason})")
            if check:
                error = "" if status.error is None else f", relative error {status.error:.1e}"
                print(f"  {'passed' if status.passed else f'FAILED: {status.failure}'}{error}")
                print(f"  on: {'; '.join(status.cases)}")
            for line, count in _stored_verdicts(result, name).items():
                print(f"  {line} ({count} {'class' if count == 1 else 'classes'} of call)")
    if failed := [name for name, status in result.operations.items() if status.passed is False]:
        remedy = "KVLAB_KERNELS=xla runs without any kernel. Please report this output."
        print(f"Error: {', '.join(failed)} failed on this device. {remedy}", file=sys.stderr)
        raise Exit(1)


def _stored_verdicts(result: Any, operation: str) -> Counter[str]:
    """Counts the operation's checks at first use, by back end and outcome."""
    return Counter(
        f"{x.backend}{', interpreted' * x.interpreted}{', with gradients' * x.gradient}: "
        + (f"FAILED its check, as {x.failure}" if x.failure else "passed its check against XLA")
        for x in result.verdicts
        if x.operation == operation
    )
