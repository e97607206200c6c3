"""Tasks for workers. They stand apart from the tests, so that a worker need not import torch to find them."""

import os
import signal
import time


def fail(task):
    raise ZeroDivisionError(f"in process {os.getpid()}")


class Tally:
    """Leaves a file behind each time that a process unpacks it."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        (self.folder / f"{os.getpid()}-{time.time_ns()}").touch()


def die_once(tally, task):
    marker = tally.folder.with_name("died")
    if task == 5 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return task**2
