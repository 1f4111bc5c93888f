"""What a process has one of: its default endpoint, and its exit."""

import atexit
import os
import sys
import threading

from sidelane import _native
from sidelane._types import Settings


def start_endpoint(
    settings: Settings, file: str | os.PathLike[str] | None, spin: float
) -> _native.Endpoint:
    texts = [(key, str(value)) for key, value in settings.items()]
    endpoint = _native.Endpoint(texts, file, spin)
    _close_when_worker_ends()
    return endpoint


class SharedEndpoint:
    """An endpoint that starts at its first use, and again after a close or a fork."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._endpoint: _native.Endpoint | None = None

    def get(self) -> _native.Endpoint:
        with self._lock:
            if self._endpoint is None or self._endpoint.closed:
                self._endpoint = start_endpoint({}, None, 0)
            return self._endpoint


default_endpoint = SharedEndpoint()
if not _native.close_after_python():
    atexit.register(_native.close_before_exit)
_worker_with_finalizer: int | None = None


def _close_when_worker_ends() -> None:
    """A forked worker of multiprocessing ends with os._exit, and so with no clean-up of Python's."""
    global _worker_with_finalizer
    if "multiprocessing" not in sys.modules or _worker_with_finalizer == os.getpid():
        return
    import multiprocessing.util

    _worker_with_finalizer = os.getpid()
    if multiprocessing.parent_process() is None:
        # A forkserver's worker imports its module before it knows that it is one.
        multiprocessing.util.register_after_fork(default_endpoint, lambda _: _add_finalizer())
    elif multiprocessing.get_start_method() != "spawn":
        _add_finalizer()


def _add_finalizer() -> None:
    import multiprocessing.util

    multiprocessing.util.Finalize(None, _close_unless_threads_remain, exitpriority=-1000)


def _close_unless_threads_remain() -> None:
    """Finalizers run before the worker waits for its threads, which may still be sending."""
    this = threading.current_thread()
    if all(thread.daemon or thread is this for thread in threading.enumerate()):
        _native.close_before_exit()
