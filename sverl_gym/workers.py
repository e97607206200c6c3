"""Running independent tasks here or in joblib workers, with the same numbers either way."""

import hashlib
import pickle
import sys
import threading
import time
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController
lazy import joblib

from sverl_gym.errors import InputError
from sverl_gym.pickling import dumps
from sverl_gym.run import current_run, deadline_in

_SECONDS_TO_START_WORKERS = 1.5
_SECONDS_TO_SHARE_OUT = 0.15
_BYTES_REMEMBERED = 2**28
_BROADCASTS_KEPT = 12
_WORKERS_DIFFER = (
    "The agent or env behaves differently in a worker, so all work stays in this process. Workers import "
    "modules afresh, and miss what was changed in one at run time."
)
_THREADED = ("torch", "scipy.linalg", "sklearn.ensemble")

# Tasks seed the global generators and share a policy, so threads of one process take turns.
_turn = threading.RLock()
_received: OrderedDict[str, Any] = OrderedDict()


class Broadcast:
    """A value that many tasks share. Each worker receives it once, and keeps it under `token`."""

    def __init__(self, value: Any, *, like: Any = None) -> None:
        """To one `Workers`, values with equal `like` are the same, so a later call finds this one's work."""
        self.value = value
        self.token = self.key = uuid.uuid4().hex
        with suppress(Exception):  # what cannot be pickled keeps the random key
            self.key = self.key if like is None else _digest(dumps(like))

    @cached_property
    def packed(self) -> bytes:
        return dumps(self.value)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


class Workers:
    """Spreads tasks over the active joblib backend once that pays. Tasks run on one thread wherever they run.

    It remembers results, so a call that was interrupted, or that asks for more, repeats nothing.
    """

    def __init__(self, n_jobs: int | None = None) -> None:
        if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, int) or n_jobs == 0):
            raise InputError(f"n_jobs must be a number of workers, -1 for all cores, or None; got {n_jobs!r}.")
        self._n_jobs = n_jobs
        self._delivered: set[str] = set()
        self._seconds_alone = 0.0
        self._started = False
        self.vetting: tuple[Callable[[Any, Any], bool], Broadcast, Callable[[], Any]] | None = None
        """`(function, shared, task)`. Workers are used only if `function(shared value, task())` is true in one."""
        self._finished: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._finished_bytes = 0

    @property
    def n_jobs(self) -> int:
        """The caller's choice, else that of joblib's `parallel_config`, else all cores."""
        return self._n_jobs or joblib.parallel.get_active_backend()[1] or -1

    @property
    def running(self) -> int:
        """How many tasks can run at once without starting any more workers."""
        return joblib.effective_n_jobs(self.n_jobs) if self._started else 1

    def map[T](
        self,
        function: Callable[..., T],
        shared: Sequence[Broadcast],
        tasks: Sequence[Any],
        *,
        seconds: float,
        units: Callable[[T], float] = lambda result: 0,
        keys: Sequence[Any] | None = None,
        usable: Callable[[Any, T], bool] = lambda task, result: True,
    ) -> list[T]:
        """`function(*shared values, task)` for each task, in order.

        `seconds` is a guess at their total time, and `units` says how much of the run's stage a result makes up.
        With `keys`, which must tell tasks apart, a remembered result is taken where it is `usable` for the task.
        """
        run, results = current_run(), dict[int, T]()
        prefix = "".join([function.__name__, *(one.key for one in shared)])
        names = [prefix + _digest(pickle.dumps(key)) for key in keys or ()]
        for index, name in enumerate(names):
            if name in self._finished and usable(tasks[index], self._finished[name][0]):
                self._finished.move_to_end(name)
                results[index] = self._finished[name][0]
                run.advance(units(results[index]))
        pending = {index: task for index, task in enumerate(tasks) if index not in results}
        if pending:
            run.admit()
        before = time.perf_counter()
        for index, result in self._run(function, shared, pending, seconds / max(len(tasks), 1)):
            results[index], now = result, time.perf_counter()
            if names:
                self._remember(names[index], result)
            run.advance(units(result), now - before)
            before = now
        return [results[index] for index in range(len(tasks))]

    def _remember(self, name: str, result: Any) -> None:
        size = 1000 + result.nbytes
        self._finished_bytes += size - self._finished.pop(name, (None, 0))[1]
        self._finished[name] = result, size
        while self._finished_bytes > _BYTES_REMEMBERED:
            self._finished_bytes -= self._finished.popitem(last=False)[1][1]

    def _run[T](
        self, function: Callable[..., T], shared: Sequence[Broadcast], pending: dict[int, Any], seconds_each: float
    ) -> Iterator[tuple[int, T]]:
        while pending:
            if len(pending) > 1 and self._pays(seconds_each * len(pending), shared) and self._vetted():
                yield from self._spread(function, shared, pending)
                return
            current_run().check()
            index, began = next(iter(pending)), time.perf_counter()
            with one_thread():
                result = function(*(one.value for one in shared), pending.pop(index))
            seconds_each = time.perf_counter() - began
            self._seconds_alone += seconds_each
            yield index, result

    def _vetted(self) -> bool:
        if self.vetting:
            function, shared, task = self.vetting
            with one_thread():
                tasks = dict.fromkeys(range(joblib.effective_n_jobs(self.n_jobs)), task())
            try:
                alike = all(dict(self._spread(function, [shared], tasks)).values())
            except ImportError, AttributeError, pickle.UnpicklingError:  # they lack the caller's code
                alike = False
            if not alike:
                warnings.warn(_WORKERS_DIFFER, stacklevel=2)
            self.vetting, self._n_jobs = None, self._n_jobs if alike else 1
        return self._n_jobs != 1

    def _pays(self, seconds: float, shared: Sequence[Broadcast]) -> bool:
        if self._n_jobs == 1 or seconds < _SECONDS_TO_SHARE_OUT or joblib.effective_n_jobs(self.n_jobs) == 1:
            return False
        if self._started:
            return True
        work = seconds + self._seconds_alone / 2
        if work <= _SECONDS_TO_START_WORKERS or current_run().seconds_left < 6 * _SECONDS_TO_START_WORKERS:
            return False
        # A worker that has to import torch takes about three times as long to start.
        return work > 3 * _SECONDS_TO_START_WORKERS or not any(b"torch" in one.packed for one in shared)

    def _spread[T](
        self, function: Callable[..., T], shared: Sequence[Broadcast], pending: dict[int, Any]
    ) -> Iterator[tuple[int, T]]:
        """Send the shared values with one task per worker, and again only when a worker says that it lacks them."""
        self._started = True
        n_workers = joblib.effective_n_jobs(self.n_jobs)
        tokens = [one.token for one in shared]
        deadline = time.time() + current_run().seconds_left
        wanted = set(tokens) - self._delivered
        self._delivered |= wanted
        while pending:
            packed = {one.token: one.packed for one in shared if one.token in wanted}
            calls = [
                joblib.delayed(_work)(function, tokens, packed if place < n_workers else {}, index, task, deadline)
                for place, (index, task) in enumerate(pending.items())
            ]
            wanted = set()
            for index, lacking, result in _dispatch(calls, self.n_jobs):
                wanted |= lacking
                if not lacking:
                    del pending[index]
                    yield index, result


def _dispatch(calls: list[Any], n_jobs: int) -> Iterator[Any]:
    backend, _ = joblib.parallel.get_active_backend()
    return_as = "generator_unordered" if backend.supports_return_generator else "list"
    with warnings.catch_warnings():
        # joblib replaces a worker that has grown by 300 MB, as one that held a MuJoCo fleet has. No work is lost.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        yield from joblib.Parallel(n_jobs, return_as=return_as, batch_size=1, max_nbytes=None)(calls)


def _work[T](
    function: Callable[..., T], tokens: list[str], packed: dict[str, bytes], index: int, task: Any, deadline: float
) -> tuple[int, set[str], T | None]:
    with _turn:
        for token in tokens:
            if token not in _received and token in packed:
                _received[token] = pickle.loads(packed[token])
            if token in _received:
                _received.move_to_end(token)
        while len(_received) > _BROADCASTS_KEPT:
            _received.popitem(last=False)
        if lacking := set(tokens) - set(_received):
            return index, lacking, None
        with one_thread(), deadline_in(deadline - time.time()):
            return index, set(), function(*(_received[token] for token in tokens), task)


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold BLAS and torch to one thread: sums then round the same way on any machine, and small batches run faster."""
    torch = sys.modules.get("torch")
    with _turn:
        threads = torch and torch.get_num_threads()
        with _thread_pools(*(name in sys.modules for name in _THREADED)).limit(limits=1):
            if torch:
                torch.set_num_threads(1)
            try:
                yield
            finally:
                if torch:
                    torch.set_num_threads(threads)


@lru_cache
def _thread_pools(*loaded: bool) -> ThreadpoolController:
    """Finding the pools takes milliseconds, so it is done again only when a library that brings one has loaded."""
    return ThreadpoolController()
