"""Running a function on the caller's own objects in a forked process, which leaves them untouched without copying."""

import gc
import mmap
import os
import pickle
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn
lazy import fcntl

from sverl_gym.pickling import dumps

_SECONDS_WITHOUT_A_SIGN = 20
_THREADED_RUNTIMES = ("jax", "tensorflow", "onnxruntime")


class ForkError(Exception):
    """This process cannot be forked, or the fork died or hung."""


def in_fork[T](function: Callable[[Callable[[], None]], T], while_waiting: Callable[[], object]) -> T:
    """`function(beat)`, or the exception that it raised. It calls `beat` often, to show that it has not hung."""
    torch = sys.modules.get("torch")
    threaded = any(name in sys.modules for name in _THREADED_RUNTIMES) or (torch and torch.cuda.is_initialized())
    if threaded or not hasattr(os, "fork"):
        raise ForkError
    (reader, writer), pulse = Pipe(duplex=False), mmap.mmap(-1, 1)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        _serve(lambda: function(lambda: pulse.__setitem__(0, 1)), writer)
    try:
        writer.close()
        silent = 0
        while not reader.poll(0.25):
            silent, pulse[0] = 0 if pulse[0] else silent + 1, 0
            if silent > 4 * _SECONDS_WITHOUT_A_SIGN:
                raise ForkError
            while_waiting()
        reply = reader.recv_bytes()
    except EOFError:
        raise ForkError from None
    finally:
        reader.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    try:
        result, error, cause = pickle.loads(reply)
    except Exception as failure:  # a user's exception may not survive pickling
        raise ForkError from failure
    if error:
        raise error from cause
    return result


def _serve(function: Callable[[], Any], writer: Any) -> NoReturn:
    try:
        gc.freeze()  # a collection would write to every page that is shared with the parent, and so copy it
        _silence_files()
        reply: tuple
        try:
            reply = function(), None, None
        except Exception as error:
            reply = None, error, error.__cause__
        writer.send_bytes(dumps(reply))
    finally:
        os._exit(0)


def _silence_files() -> None:
    """Send what the fork prints or logs nowhere, and give it places of its own in the files that it reads."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
            reading = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if descriptor in (1, 2) or (regular and not reading):
                os.dup2(nowhere, descriptor)
            elif regular:
                own = os.open(f"/dev/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
