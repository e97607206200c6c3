"""Running independent tasks here or in joblib workers, with the same numbers either way."""

import math
import pickle
import sys
import threading
import time
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController
lazy import joblib
lazy from tqdm.auto import tqdm

from sverl_gym.errors import InputError
from sverl_gym.pickling import dumps

_SECONDS_TO_START_WORKERS = 1.5
_SECONDS_TO_SHARE_OUT = 0.15
_SECONDS_BEFORE_A_BAR = 2.0
_PARCELS_KEPT = 12

# Tasks seed the global generators and share a policy, so threads of one process take turns.
_turn = threading.RLock()
_received: OrderedDict[str, Any] = OrderedDict()


class Parcel:
    """A value that many tasks share. Each worker receives it once, and keeps it under `token`."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.token = uuid.uuid4().hex

    @cached_property
    def packed(self) -> bytes:
        return dumps(self.value)


class Workers:
    """Spreads tasks over the active joblib backend once that pays. Tasks run on one thread wherever they run."""

    def __init__(self, n_jobs: int | None = None) -> None:
        if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, int) or n_jobs == 0):
            raise InputError(f"n_jobs must be a number of workers, -1 for all cores, or None; got {n_jobs!r}.")
        self.n_jobs = -1 if n_jobs is None else n_jobs
        self._delivered: set[str] = set()
        self._seconds_alone = 0.0
        self._started = False

    def map[T](
        self,
        function: Callable[..., T],
        shared: Sequence[Parcel],
        tasks: Sequence[Any],
        *,
        seconds: float,
        on_result: Callable[[T], object] | None = None,
    ) -> list[T]:
        """`function(*shared values, task)` for each task, in order. `seconds` is a guess at their total time."""
        results: dict[int, T] = {}
        for index, result in self._run(function, shared, tasks, seconds):
            results[index] = result
            if on_result:
                on_result(result)
        return [results[index] for index in range(len(tasks))]

    def _run[T](
        self, function: Callable[..., T], shared: Sequence[Parcel], tasks: Sequence[Any], seconds: float
    ) -> Iterator[tuple[int, T]]:
        for index, task in enumerate(tasks):
            left = len(tasks) - index
            if left > 1 and self._pays(seconds * left / len(tasks), shared):
                yield from self._spread(function, shared, dict(list(enumerate(tasks))[index:]))
                return
            began = time.perf_counter()
            with one_thread():
                result = function(*(parcel.value for parcel in shared), task)
            took = time.perf_counter() - began
            self._seconds_alone += took
            seconds = took * len(tasks)
            yield index, result

    def _pays(self, seconds: float, shared: Sequence[Parcel]) -> bool:
        if self.n_jobs == 1 or seconds < _SECONDS_TO_SHARE_OUT:
            return False
        if joblib.effective_n_jobs(self.n_jobs) == 1:
            return False
        if self._started:
            return True
        work = seconds + self._seconds_alone / 2
        if work <= _SECONDS_TO_START_WORKERS:
            return False
        # A worker that has to import torch takes about three times as long to start.
        return work > 3 * _SECONDS_TO_START_WORKERS or not any(b"torch" in parcel.packed for parcel in shared)

    def _spread[T](
        self, function: Callable[..., T], shared: Sequence[Parcel], pending: dict[int, Any]
    ) -> Iterator[tuple[int, T]]:
        """Send the parcels with one task per worker, and again only when a worker says that it lacks them."""
        self._started = True
        n_workers = joblib.effective_n_jobs(self.n_jobs)
        tokens = [parcel.token for parcel in shared]
        wanted = set(tokens) - self._delivered
        self._delivered |= wanted
        while pending:
            packed = {parcel.token: parcel.packed for parcel in shared if parcel.token in wanted}
            calls = [
                joblib.delayed(_work)(function, tokens, packed if place < n_workers else {}, index, task)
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
    function: Callable[..., T], tokens: list[str], packed: dict[str, bytes], index: int, task: Any
) -> tuple[int, set[str], T | None]:
    with _turn:
        for token in tokens:
            if token not in _received and token in packed:
                _received[token] = pickle.loads(packed[token])
            if token in _received:
                _received.move_to_end(token)
        while len(_received) > _PARCELS_KEPT:
            _received.popitem(last=False)
        if lacking := set(tokens) - set(_received):
            return index, lacking, None
        with one_thread():
            return index, set(), function(*(_received[token] for token in tokens), task)


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold BLAS and torch to one thread: sums then round the same way on any machine, and small batches run faster."""
    torch = sys.modules.get("torch")
    with _turn:
        threads = torch and torch.get_num_threads()
        with _thread_pools(torch is not None, "scipy.linalg" in sys.modules).limit(limits=1):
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


class ProgressBar:
    """A bar that appears only once the work has taken two seconds, and leaves no trace. Short work pays nothing."""

    def __init__(self, enabled: bool, total: float, label: str) -> None:
        self.total, self.done = total, 0.0
        self._label, self._due = label, time.perf_counter() + _SECONDS_BEFORE_A_BAR if enabled else math.inf
        self._bar: tqdm | None = None

    def update(self, amount: float = 1) -> None:
        self.done += amount
        if self._bar is None and self.done < self.total and time.perf_counter() > self._due:
            shape = "{l_bar}{bar}| {remaining} left"
            self._bar = tqdm(
                total=max(self.total, self.done), initial=self.done, desc=self._label, leave=False, bar_format=shape
            )
        elif self._bar is not None:
            self._bar.total = max(self.total, self.done)
            self._bar.update(amount)

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
