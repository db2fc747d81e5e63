"""Real processes, each with simulated CPU devices, that talk over loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*arguments, devices=1, **options):
    """Runs Python with these arguments."""
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": str(ROOT),
    }
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment | options.pop("env", {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def start_hosts(count, *arguments, **options):
    address = f"127.0.0.1:{free_port()}"
    flags = ("--coordinator", address, "--num-processes", count, "--process-id")
    return [start(*arguments, *flags, index, **options) for index in range(count)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finish(*processes, status=0):
    """Returns the first one's standard output and standard error."""
    try:
        outputs = [process.communicate(timeout=1200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == status, errors[-3000:]
    return outputs[0]


def wait_for(path, *processes):
    while not path.exists():
        for process in processes:
            assert process.poll() is None, process.communicate()[1][-3000:]
        time.sleep(0.005)


def logged(run, key="loss"):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


def saved_steps(run):
    return sorted(int(x.name) for x in (run / "checkpoints").iterdir() if x.name.isdecimal())
