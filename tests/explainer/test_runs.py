"""One run that can stop and go on. Time is told by a clock that only the agent moves."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest

import sverl_gym as sv
from sverl_gym import run, workers
from sverl_gym.explainer.options import ExplainerOptions, Options
from tests.toys import Signals, assert_near

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}


class Metered:
    """An agent whose every decision takes a millisecond of `clock`. All copies share the class."""

    calls, interrupt_at = 0, None

    def __call__(self, seen):
        Metered.calls += 1
        if Metered.calls == Metered.interrupt_at:
            raise KeyboardInterrupt
        return int(seen[0] > 0)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    def now():
        return Metered.calls / 1000

    monkeypatch.setattr(Metered, "calls", 0)
    monkeypatch.setattr(Metered, "interrupt_at", None)
    for module in (run, workers):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=now, time=time.time))
    return now


QUESTIONS = {"overall": (None, {}), "local": ([1, 0, 0], {}), "policy": ([1, 0, 0], {"kind": "policy", "tolerance": 0})}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_slow_agent_is_answered_in_time_and_the_reported_sizes_repeat_the_numbers(name, clock):
    state, options = QUESTIONS[name]
    result = sv.explain(Metered(), Signals(steps=10), state, max_seconds=30, **options, **QUIET)
    assert clock() <= 30 and result.diagnostics["stopped_by"] == "max_seconds"
    assert_near(result.focused(), [2.75 if state is None else 0.5, 0, 0])
    sizes = {size: result.settings[size] for size in ("n_states", "budget")}
    again = sv.explain(Metered(), Signals(steps=10), state, max_seconds=None, **sizes, **options, **QUIET)
    assert np.array_equal(again.values, result.values) and np.array_equal(again.stderr, result.stderr)
    assert f"n_states={sizes['n_states']}" in result.notes[-1]


def test_a_slow_agents_episode_is_sized_to_the_time(clock):
    explainer = sv.Explainer(Metered(), Signals(steps=50), n_states=800, **QUIET)
    assert explainer.fitted
    began = clock()
    result = explainer.explain_episode(seed=0, key_steps=0, max_seconds=20).explanation
    assert clock() - began <= 20 and result.settings["budget"]
    assert np.abs(result.values).mean(axis=(0, 2)) == pytest.approx([0.5, 0, 0], abs=0.1)


def test_evaluating_and_selecting_keep_to_the_time(clock):
    explainer = sv.Explainer(Metered(), Signals(steps=10), n_states=800, **QUIET)
    evaluation = explainer.evaluate("obs_0", tolerance=0, max_seconds=10)
    assert clock() <= 10 and abs(evaluation.mean - 5) < 4.5 * evaluation.stderr and evaluation.notes
    began = clock()
    assert explainer.select_features(max_seconds=10).kept == ("obs_0",) and clock() - began <= 10


def test_no_time_for_any_answer_is_an_error_and_nothing_is_lost():
    explainer = sv.Explainer(Metered(), Signals(steps=10), n_states=800, **QUIET)
    with pytest.raises(sv.TooLargeError, match=r"max_seconds=0\.5 ran out"):
        explainer.explain(max_seconds=0.5)
    assert_near(explainer.explain(budget=5000), [2.75, 0, 0])


def cost_of(call):
    before = Metered.calls
    return call(), Metered.calls - before


def explainer():
    made = sv.Explainer(Metered(), Signals(steps=10), n_states=800, max_seconds=None, **QUIET)
    assert made.fitted
    return made


def test_after_ctrl_c_the_same_call_goes_on_to_the_same_answer():
    whole = explainer().explain(budget=40_000, tolerance=0)
    interrupted = explainer()
    Metered.interrupt_at = Metered.calls + int(0.7 * whole.cost["env_steps"])
    with pytest.raises(KeyboardInterrupt):
        interrupted.explain(budget=40_000, tolerance=0)
    so_far = interrupted.explain(budget=40_000, tolerance=0, max_seconds=1e-9)
    assert_near(so_far, [2.75, 0, 0])
    assert 0 < so_far.cost["env_steps"] < whole.cost["env_steps"]
    resumed, rest = cost_of(lambda: interrupted.explain(budget=40_000, tolerance=0))
    assert np.array_equal(resumed.values, whole.values) and rest < 0.4 * whole.cost["env_steps"]


@pytest.mark.parametrize(
    ("less", "more"),
    [
        ({"tolerance": 0.12}, {"tolerance": 0.06}),
        ({"budget": 50_000, "tolerance": 0}, {"budget": 70_000, "tolerance": 0}),
    ],
)
def test_asking_for_more_goes_on_from_the_work_done(less, more):
    warm = explainer()
    earlier = warm.explain(**less).cost["env_steps"]
    result, cost = cost_of(lambda: warm.explain(**more))
    assert np.array_equal(result.values, explainer().explain(**more).values)
    assert 0 < cost <= result.cost["env_steps"] - earlier / 2


def test_one_bar_never_goes_back_and_knows_the_time_left(monkeypatch, clock):
    shown = []

    class Bar:
        format_interval = staticmethod(str)

        def __init__(self, **_):
            assert not shown
            self.n = 0

        def set_postfix_str(self, text, refresh):
            self.left = float(text.split()[0]) if text else None

        def update(self, more):
            self.n += more
            shown.append((clock(), self.n, self.left))

        set_description = close = lambda self, *_, **__: None

    monkeypatch.setattr(run, "tqdm", Bar)
    sv.explain(Metered(), Signals(steps=10), n_states=1600, budget=60_000, tolerance=0, seed=0, n_jobs=1)
    assert all(one[1] <= other[1] <= 1 for one, other in itertools.pairwise(shown))
    ratios = [left / (clock() - now) for now, _, left in shown if 0.1 * clock() < now < 0.9 * clock()]
    assert len(ratios) > 10 and min(ratios) > 0.5 and max(ratios) < 2


def test_every_typed_option_has_a_default():
    assert ExplainerOptions.__optional_keys__ == Options.__dataclass_fields__.keys()
