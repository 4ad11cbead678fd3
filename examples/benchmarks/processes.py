"""Run a measurement in a new process on one core. It serves the peers too, so it imports no torch."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def in_new_process(function: Callable[..., dict], *arguments: Any, python: str = sys.executable) -> dict:
    """What `function(*arguments)` returns, through JSON, or no seconds if its `cpu_limit` ended it."""
    module = sys.modules[function.__module__].__spec__.name
    command = [python, "-m", __name__, module, function.__name__, json.dumps(arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | ONE_THREAD)
    if done.returncode == -signal.SIGPROF:
        return {"seconds": None}
    done.check_returncode()
    return json.loads(done.stdout.splitlines()[-1])


def cpu_seconds() -> float:
    """Of this process, and of a compiler that it ran."""
    return time.process_time() + sum(os.times()[2:4])


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """End the process if the block takes more CPU seconds, even inside a library's machine code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # before the imports, which size their thread pools by it
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    module, name, arguments = sys.argv[1:]
    result = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    print(json.dumps(result, default=lambda array: array.tolist()))
