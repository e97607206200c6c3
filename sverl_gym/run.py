"""One public call's clock and progress bar. `max_seconds` acts through here and nowhere else."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

lazy from tqdm.auto import tqdm

from sverl_gym.errors import BudgetError, TooLargeError

_SECONDS_BEFORE_A_BAR = 2.0
_SPARE_TIME = 0.85
"""The share of the time left that a smaller job is planned to take."""
_MOST_ATTEMPTS = 6


class OutOfTime(BaseException):
    """The work in hand would not end in time. It is no `Exception`, so that users' code cannot swallow it."""


@dataclass
class _Stage:
    guess: float
    expected: float = 0.0
    done: float = 0.0
    timed: float = 0.0
    seconds: float = 0.0

    @property
    def seconds_each(self) -> float:
        return self.seconds / self.timed if self.timed else self.guess


class Run:
    """Tracks one stage of work at a time, in that stage's own units, such as env steps.

    Stages say how much they expect to do and how much they have done. The bar and the deadline follow from that.
    """

    def __init__(self, max_seconds: float | None = None, progress: bool = False) -> None:
        self.max_seconds = math.inf if max_seconds is None else max_seconds
        self.began = self._shown_at = self._counted_at = time.perf_counter()
        self.deadline = self.began + self.max_seconds
        self.stopping = False
        """Whether to answer from the work already done, and start no more."""
        self.later_seconds = 0.0
        """A guess at the stages after this one."""
        self.parts_left = 0
        """For a call that makes other calls: how many more follow the present one."""
        self._progress, self._share, self._stages = progress, 0.0, dict[str, _Stage]()
        self._following, self._done_before = 0.0, dict[str, float]()
        self._bar: tqdm | None = None
        self._outer = _current.get(None)
        """The call that this one is a part of, and whose bar it moves."""
        self.stage("Trying the agent", 0.0)

    @contextmanager
    def active(self) -> Iterator[Run]:
        token = _current.set(self)
        try:
            yield self
        except OutOfTime:
            raise TooLargeError(
                f"max_seconds={self.max_seconds:g} ran out before there was any answer ({self._label.lower()}). Raise "
                "it, or pass None for no limit. An Explainer keeps its work, and the same call goes on from there."
            ) from None
        finally:
            _current.reset(token)
            if self._bar is not None:
                self._bar.close()

    @contextmanager
    def limited(self, share: float) -> Iterator[None]:
        """Give a block only a share of the time that is left."""
        deadline = self.deadline
        self.deadline = min(deadline, time.perf_counter() + share * self.seconds_left)
        try:
            yield
        finally:
            self.deadline = deadline

    @contextmanager
    def followed_by(self, share: float) -> Iterator[None]:
        """After this block comes more work of its kind: this share of as much again."""
        self._following, self._done_before = share, {label: stage.done for label, stage in self._stages.items()}
        try:
            yield
        finally:
            self._following = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.perf_counter(), 0.0)

    def stage(self, label: str, seconds_each: float) -> None:
        """Turn to a stage. `seconds_each` is a guess at one unit's time, until some have been timed."""
        self._label, self._stage = label, self._stages.setdefault(label, _Stage(seconds_each))

    @property
    def seconds_each(self) -> float:
        return self._stage.seconds_each

    @property
    def is_timed(self) -> bool:
        return self._stage.timed > 0

    def expect(self, units: float) -> None:
        """The stage has this many units still to do."""
        self._stage.expected, self._counted_at = self._stage.done + units, time.perf_counter()

    def admit(self) -> None:
        """Raise `OutOfTime` unless there is time for what the stage expects."""
        if self.stopping or self._seconds_to_go() > self.seconds_left:
            raise OutOfTime

    def advance(self, units: float, seconds: float | None = None) -> None:
        """Count finished work. Work that was remembered from an earlier call has no `seconds`."""
        self._stage.done, self._counted_at = self._stage.done + units, time.perf_counter()
        if seconds is not None:
            self._stage.timed += units
            self._stage.seconds += seconds
        self._show()

    def check(self) -> None:
        """Raise `OutOfTime` if the deadline has passed. Long loops call this at every step."""
        now = time.perf_counter()
        if now > self.deadline:
            raise OutOfTime
        if self._progress and now > self._shown_at + 0.25:
            self._show()

    def in_time[T](self, items: Iterable[T]) -> Iterator[T]:
        """The items, with a `check` before each."""
        for item in items:
            self.check()
            yield item

    def fit_in[T](
        self, attempt: Callable[[int | None], T], asked: int | None, label: str, parts: float = 1
    ) -> tuple[T, int | None]:
        """`attempt(asked)` and None or, if time is short, the attempt of the largest size that fits, and that size.

        A size is in the units of the stage `label`, for each of `parts`. The clock only picks the size, so the same
        size gives the same numbers without it. Attempts reuse each other's work. If none ends, the answer comes from
        the furthest one as far as it got, and the size is 0.
        """
        found: tuple[T, int] | None = None
        size, furthest, most_done, too_big = asked, asked, -1.0, asked or math.inf
        for tries in range(_MOST_ATTEMPTS):
            self._stages.get(label, _Stage(0)).done = 0
            try:
                answer = attempt(size)
                if size is None or not tries:
                    return answer, None
                found = answer, size
            except OutOfTime:
                too_big = min(too_big, size or math.inf)
            except BudgetError:
                if not tries:
                    raise
                break
            stage = self._stages.get(label, self._stage)
            if stage.done > most_done and not (found and found[1] == size):
                furthest, most_done = size, stage.done
            affordable = _SPARE_TIME * self.seconds_left / max(stage.seconds_each, 1e-9)
            size = int(min((affordable + (0 if tries else stage.done)) / parts, 0.8 * too_big, 2**62))
            if size * parts < max(most_done / 3, 1) or (found and size < 1.5 * found[1]):
                break
        if found:
            return found
        deadline, self.stopping, self.deadline = self.deadline, True, math.inf
        try:
            return attempt(furthest), 0
        finally:
            self.deadline, self.stopping = deadline, False

    def _seconds_to_go(self) -> float:
        stage = self._stage
        following = self._following * (stage.expected - self._done_before.get(self._label, 0))
        return (max(stage.expected - stage.done, 0) + max(following, 0)) * self.seconds_each

    def _show(self) -> None:
        if self._progress:
            in_hand = time.perf_counter() - self._counted_at  # spent on a task that has not been counted yet
            left = max(self._seconds_to_go() - in_hand, 0) + self.later_seconds
            planned = bool(self._stage.expected or self.later_seconds)
            if self._outer:
                spent, self._shown_at = time.perf_counter() - self.began, time.perf_counter()
                self._outer._draw(self._label, left + self._outer.parts_left * (spent + left), planned)
            else:
                self._draw(self._label, left, planned)

    def _draw(self, label: str, left: float, planned: bool) -> None:
        """Move the bar towards its end at the pace that would get it there on time, so that it never goes back."""
        now = time.perf_counter()
        left = max(min(left, self.began + self.max_seconds - now), 0.05 * (now - self.began))
        passed, self._shown_at = now - self._shown_at, now
        if planned:
            self._share += (1 - self._share) * passed / (passed + left)
        if self._bar is None and now > self.began + _SECONDS_BEFORE_A_BAR:
            self._bar = tqdm(total=1.0, desc=label, leave=False, miniters=0, bar_format="{l_bar}{bar}|{postfix}")
        if self._bar is not None:
            self._bar.set_description(label, refresh=False)
            self._bar.set_postfix_str(f"{tqdm.format_interval(math.ceil(left))} left" if planned else "", refresh=False)
            self._bar.update(self._share - self._bar.n)


_current: ContextVar[Run] = ContextVar("run")


def current_run() -> Run:
    """The run of the public call in progress. Outside one, there is no limit and no bar."""
    return _current.get(None) or Run()


@contextmanager
def deadline_in(seconds: float) -> Iterator[None]:
    """In a worker, carry on the caller's deadline."""
    token = _current.set(Run(seconds))
    try:
        yield
    finally:
        _current.reset(token)
