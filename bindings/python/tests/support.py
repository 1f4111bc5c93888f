"""What the tests share."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import sidelane

T = TypeVar("T")
Pair = tuple[sidelane.Connection, sidelane.Connection]

CHECKOUT = Path(__file__).parents[3]
# In seconds. Only a failing test waits this long.
PATIENCE = 120
MIB = 1 << 20


def present(value: T | None) -> T:
    assert value is not None
    return value


def pattern(size: int) -> bytes:
    """Its period divides no power of two, so a misplaced piece shows."""
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def fill(send: Callable[[], object]) -> int:
    """Sends until that times out, and returns how many it sent."""
    for count in range(100_000):
        try:
            send()
        except TimeoutError:
            return count
    raise AssertionError("the sender was never held back")


@contextlib.contextmanager
def started(command: Sequence[str | Path]) -> Iterator[subprocess.Popen[str]]:
    """A process with pipes. It and its children are killed at the end of the block."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def python(code: str, *arguments: str) -> list[str]:
    prelude = "import os, signal, sys, threading, time, sidelane\n"
    return [sys.executable, "-c", prelude + inspect.cleandoc(code), *arguments]


def read_line(process: subprocess.Popen[str]) -> str:
    line = present(process.stdout).readline()
    assert line, present(process.stderr).read()
    return line.strip()


def finish(process: subprocess.Popen[str], *, is_quiet: bool = True) -> str:
    """Ends its input, and returns the rest of its output once it has succeeded."""
    output, errors = process.communicate(timeout=2 * PATIENCE)
    assert process.returncode == 0 and not (is_quiet and errors), errors
    return output.strip()


def run(command: Sequence[str | Path], *, is_quiet: bool = True) -> str:
    with started(command) as process:
        return finish(process, is_quiet=is_quiet)


def in_own_network(script: str, *arguments: str | Path) -> list[str | Path]:
    """The command for a shell script, in a network that leads nowhere. All that it starts ends with it."""
    as_root = [] if os.getuid() == 0 else ["--map-root-user"]
    script = f"ip link set lo up\n{script}"
    alone = ["--net", "--pid", "--kill-child", "--mount-proc"]
    return ["unshare", *alone, *as_root, "sh", "-ec", script, "-", *arguments]
