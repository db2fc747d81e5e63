"""`kvlab devices`: lists the devices and the kernels chosen for them."""

import sys
from typing import Annotated

from typer import Exit, Option

import kvlab
from kvlab.cli import groups
from kvlab.cli.output import print_json


def devices(
    *,
    check: Annotated[
        bool, Option("--check", help="Also check each kernel's output against its reference.")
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
    if failed := [name for name, status in result.operations.items() if status.passed is False]:
        remedy = "Set KVLAB_KERNELS=xla to run without the kernels, and report this output."
        print(f"Error: {', '.join(failed)} failed on this device. {remedy}", file=sys.stderr)
        raise Exit(1)
