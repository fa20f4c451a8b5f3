"""The CPU time of other processes."""

import ctypes
import os
import resource
import time

IDLE_WINDOW_SECONDS = 0.25
IDLE_SHARE_OF_A_CORE = 0.02
PATIENCE_SECONDS = 600


def cpu_seconds_of_children() -> float:
    """Of those that have ended and been waited for."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def cpu_seconds_once_idle(pid: int) -> float:
    """Waits until a running process is idle, and returns what all its threads have used so far."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        before = time.clock_gettime(clock.value)
        time.sleep(IDLE_WINDOW_SECONDS)
        now = time.clock_gettime(clock.value)
        if now - before < IDLE_WINDOW_SECONDS * IDLE_SHARE_OF_A_CORE:
            return now
    raise TimeoutError(f"waited {PATIENCE_SECONDS} s for process {pid} to be idle")
