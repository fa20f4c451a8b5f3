"""Measures a command's time and memory.

A child's peak resident size starts at its parent's, so the command is launched by this file as a small process
of its own, and not by a benchmark that holds gigabytes.
"""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

TIME_LIMIT_SECONDS = 1800
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure(command: Sequence[str]) -> Usage:
    """The command must succeed."""
    launcher = subprocess.run([sys.executable, "-S", __file__, *command], capture_output=True, text=True)
    if launcher.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{launcher.stderr[-4000:]}")
    return Usage(*json.loads(launcher.stdout))


def _launch(command: Sequence[str]) -> Usage:
    started = time.monotonic()
    # With a pipe to wait on, the command's end is seen at once. A bare time limit would poll for it.
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True, timeout=TIME_LIMIT_SECONDS)
    seconds = time.monotonic() - started
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Usage(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * MAXRSS_UNIT_BYTES)


if __name__ == "__main__":
    print(json.dumps(_launch(sys.argv[1:])))
