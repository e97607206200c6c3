"""Fitting one model on each of several sets of visited states."""

from collections.abc import Callable

from sverl_gym.conditionals.interface import Visits
from sverl_gym.randomness import derive_seed
from sverl_gym.run import current_run
from sverl_gym.workers import Broadcast, Workers, one_thread

_NETWORK_REPLICATES = 6


def fit_replicates[T](
    fit: Callable[[Visits, int], T],
    visits: list[Visits],
    seconds_each: float,
    seed: int,
    workers: Workers,
) -> list[T]:
    """`fit(visits, seed)` for each set of visits, with a seed of its own."""
    tasks = [(part, derive_seed(seed, "replicate", place)) for place, part in enumerate(visits)]
    if not seconds_each:  # These models are little more than their states, which a worker would only copy.
        with one_thread():
            return [fit(*task) for task in tasks]
    current_run().stage("Fitting", seconds_each)
    current_run().expect(len(tasks))
    return workers.map(_fit_one, (Broadcast(fit),), tasks, seconds=seconds_each * len(tasks), units=lambda _: 1)


def regroup(visits: list[Visits]) -> list[Visits]:
    """The same states in the fewer sets that networks are trained on. Logged states go to every one."""
    if all(part.rows is visits[0].rows for part in visits):
        return visits[:1] * _NETWORK_REPLICATES
    return [Visits.pool(visits[place::_NETWORK_REPLICATES]) for place in range(min(_NETWORK_REPLICATES, len(visits)))]


def _fit_one[T](fit: Callable[[Visits, int], T], task: tuple[Visits, int]) -> T:
    return fit(*task)
