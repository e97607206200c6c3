import numpy as np
import pytest

from sverl_gym.conditionals import Source, Visits, fit_conditional
from sverl_gym.features.layout import Columns
from sverl_gym.workers import Workers


def total(rows):
    return rows.sum(axis=1, keepdims=True, dtype=float)


def make_source(draw, *, outputs=total, low=-np.inf, high=np.inf, discrete=False, pixel=False, length=20, **fields):
    """A source whose states come from `draw(rng, count)`, in episodes of `length`."""
    width = draw(np.random.default_rng(0), length).shape[1]
    columns = Columns(*(np.broadcast_to(value, width) for value in (low, high, discrete, pixel)))

    def collect(count, each):
        each = -(-each // length) * length
        return [Visits(draw(np.random.default_rng(i), each), np.arange(each) // length) for i in range(count)]

    return Source(
        columns,
        **{"owner": np.arange(width), "most_states": 32_000, **fields},
        outputs=outputs,
        collect=collect,
    )


@pytest.fixture(scope="session")
def source():
    return make_source


@pytest.fixture(scope="session")
def fit():
    def fit(choice, source, **options):
        return fit_conditional(choice, source, **{"seed": 0, "workers": Workers(1), **options})

    return fit


@pytest.fixture(scope="session")
def draws():
    def draws(replicates, row, observed, count=500):
        """`count` draws from each replicate, given the observed entries of one row."""
        rows, masks = np.tile(np.float32(row), (count, 1)), np.tile(np.array(observed, bool), (count, 1))
        rng = np.random.default_rng(0)
        return np.vstack([replicate.sample(rows, masks, rng) for replicate in replicates])

    return draws
