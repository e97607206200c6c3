"""What went wrong in an episode: where the action mattered, and which readings did not fit the others."""

import os
import time
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from sverl_gym.errors import EndlessError, InputError, ModelError
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.fitting import FitCache
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.games.setting import ROLLING_OUT
from sverl_gym.randomness import resolve_seed
from sverl_gym.results import EpisodeExplanation, Explanation
from sverl_gym.rollouts.acting import View, random_actions
from sverl_gym.rollouts.engine import Plan, finite_returns, roll_out
from sverl_gym.rollouts.masking import fill_in
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.simulator import Recorder, Start
from sverl_gym.simulator.recorder import Tape, tapes
from sverl_gym.simulator.stack import is_mujoco, legal_actions
from sverl_gym.simulator.vec_envs import plain_env

_STAKES_WORK = 4e6
_STEPS_TRIED = (8, 60)
_STREAMS = (4, 32)
_OTHER_ACTIONS = 5
NO_TIME = "`max_seconds` left no time to try other actions, so there are no key steps."
BUDGET_BY_STEP = "`budget` was for each step of the episode."
_SURPRISE_DRAWS = 16
_SURPRISE_NUMBERS = 2**26


class Stakes(NamedTuple):
    """At some steps, the return after the best action tried minus that after the worst."""

    steps: np.ndarray
    values: np.ndarray
    stderr: np.ndarray
    confirmed: np.ndarray
    """Where the stake was not picked for being large."""
    env_steps: int = 0


def play(problem: Problem, seed: int) -> Tape:
    """The episode that the agent plays after a reset with this seed."""
    policy, patience, rng = (
        problem.policy,
        problem.world.profile.patience,
        np.random.default_rng(problem.seed("episode", seed)),
    )
    env, memory = Recorder(problem.world.copies.new(seed)), None
    observation, _ = env.reset(seed=seed)
    for _ in range(patience):
        current_run().check()
        legal = legal_actions(env) if problem.has_masks else None
        actions, memory = policy.act(
            problem.layout.encode(observation)[None], rng, None if legal is None else legal[None], memory
        )
        observation, _, terminated, truncated, _ = env.step(actions[0])
        if terminated or truncated:
            problem.world.simulator.close()
            return env.tapes[0]
    raise EndlessError(f"The episode had not ended after {patience:,} steps. Wrap the env in a TimeLimit.")


def choose_tape(problem: Problem, recorder: Any, seed: int | None, key_steps: int) -> Tape:
    if isinstance(key_steps, bool) or not isinstance(key_steps, Integral) or key_steps < 0:
        raise InputError(f"key_steps must be a whole number from 0 up; got {key_steps!r}.")
    if recorder is not None and seed is not None:
        raise InputError("Pass either a Recorder or a seed: each names an episode.")
    problem.examine(needs_env=seed is not None or key_steps > 0)
    if seed is not None:
        return play(problem, resolve_seed(seed))
    if isinstance(recorder, Integral):
        raise InputError(f"To explain the episode of a seed, pass it by name: explain_episode(seed={recorder}).")
    env = problem.subject.live() if recorder is None else plain_env(recorder)
    if tape := next((tape for tape in tapes(env) if tape.actions), None):
        return tape
    if recorder is None:
        problem.examine()
        return play(problem, problem.options.seed)
    raise InputError("The env holds no recorded steps. Wrap it as env = sv.Recorder(env), and play an episode in it.")


def solved_stakes(mode: ExactMode, states: list[State]) -> Stakes:
    if mode.model.hidden_state:
        raise ModelError("A recorded episode holds hidden state that the model averages over.")
    values = mode.solver.action_values(np.array([state.row for state in states]))
    return Stakes(
        np.arange(len(states)),
        np.nanmax(values, 1) - np.nanmin(values, 1),
        np.zeros(len(states)),
        np.ones(len(states), bool),
    )


def tried_stakes(mode: SampledMode, states: list[State], locator: Locator, key_steps: int) -> Stakes:
    """Try other actions at as many evenly spaced steps as a fixed amount of work allows.

    The largest of many noisy stakes owe much to luck, so those steps are then measured afresh, with more rollouts.
    """
    problem, options = mode.problem, mode.problem.options
    settings, actions = problem.rollout_settings(options.gamma, options.horizon), problem.policy.actions
    count = actions.n_outputs if actions.discrete else 1 + _OTHER_ACTIONS
    cost = count * (settings.typical + (0 if problem.world.profile.copyable else len(states) / 2))
    affordable = problem.world.steps(_STAKES_WORK)
    rng = np.random.default_rng(problem.seed("stakes"))

    def measure(steps: np.ndarray) -> np.ndarray:
        streams = int(np.clip(affordable / cost / len(steps), *_STREAMS))
        view, tasks = locator.view([states[step] for step in steps]), []
        for place, step in enumerate(steps):
            tried = _alternatives(problem, view[place : place + 1])
            starts, _ = locator.starts(states[step]).draw(settings.world.value, 0, streams, rng)
            lanes, first = np.repeat(np.arange(streams), len(tried)), np.concatenate([tried] * streams)
            tasks.append(
                (starts, Plan(lanes, int(rng.integers(2**62)), settings.gamma, settings.horizon, first_actions=first))
            )
        run, planned = current_run(), len(steps) * streams * cost
        run.stage(ROLLING_OUT, settings.step_seconds)
        run.expect(planned)
        found = problem.workers.map(
            _stake, [settings.world], tasks, seconds=planned * run.seconds_each, units=lambda stake: stake[2]
        )
        return np.array(found)

    spread = int(np.clip(affordable / cost / _STREAMS[0], *_STEPS_TRIED))
    steps = np.unique(np.linspace(0, len(states) - 1, spread).astype(int))
    found = measure(steps)
    spent = found[:, 2].sum()
    leading = np.argsort(-found[:, 0], kind="stable")[: 2 * key_steps]
    if len(uncertain := leading[found[leading, 1] > 0]):
        found[uncertain] = measure(steps[uncertain])
        spent += found[uncertain, 2].sum()
    return Stakes(steps, found[:, 0], found[:, 1], np.isin(np.arange(len(steps)), leading), round(spent))


def _alternatives(problem: Problem, view: View) -> np.ndarray:
    """Every legal action or, where they are too many, the agent's own and a few that are the same at every step."""
    policy, rng = problem.policy, np.random.default_rng(0)
    if policy.actions.discrete:
        return policy.actions.start + (
            np.arange(policy.actions.n_outputs) if view.legal is None else np.flatnonzero(view.legal)
        )
    legal = None if view.legal is None else view.legal.repeat(_OTHER_ACTIONS, axis=0)
    own, _ = policy.act(view.rows, np.random.default_rng(1), view.legal, view.memory)
    return np.concatenate([own, random_actions(policy, _OTHER_ACTIONS, legal, rng)])


def _stake(world: World, task: tuple[list[Start], Plan]) -> tuple[float, float, float]:
    """Each stream scores the best and worst actions as the other streams rank them, so that luck is not a stake."""
    starts, plan = task
    played = roll_out(world, None, starts, plan)
    returns = finite_returns(world, played).reshape(len(starts), -1)
    others, streams = returns.sum(axis=0) - returns, np.arange(len(starts))
    gaps = returns[streams, others.argmax(axis=1)] - returns[streams, others.argmin(axis=1)]
    return max(float(gaps.mean()), 0.0), float(gaps.std(ddof=1) / np.sqrt(len(gaps))), played.steps.sum()


def assemble(
    fits: FitCache | None,
    locator: Locator,
    tape: Tape,
    states: list[State],
    explanation: Explanation,
    stakes: Stakes | None,
    key_steps: int,
    began: float,
) -> EpisodeExplanation:
    problem = locator.problem
    stakes = stakes or Stakes(np.zeros(0, int), np.zeros(0), np.zeros(0), np.zeros(0, bool))
    sure = (stakes.values - 2 * stakes.stderr) * stakes.confirmed
    keys = tuple(sorted(int(stakes.steps[i]) for i in np.argsort(-sure, kind="stable")[:key_steps] if sure[i] > 1e-9))
    space = problem.policy.actions.space
    actions = np.array([np.reshape(action, space.shape) for action in tape.actions])
    explanation = replace(
        explanation,
        cost={
            **explanation.cost,
            "env_steps": explanation.cost["env_steps"] + stakes.env_steps,
            "seconds": time.perf_counter() - began,
        },
    )
    if explanation.action is not None:
        explanation = replace(explanation, action=actions - problem.policy.actions.start)
    return EpisodeExplanation(
        explanation=explanation,
        actions=actions,
        rewards=np.array(tape.rewards),
        stakes_steps=stakes.steps,
        stakes=stakes.values,
        stakes_stderr=stakes.stderr,
        key_steps=keys,
        frames=_frames(problem, locator, {step: states[step] for step in keys}),
        surprise=_surprise(problem, fits, locator.view(states)) if fits else None,
        seed=tape.seed,
    )


def _frames(problem: Problem, locator: Locator, states: dict[int, State]) -> dict[int, np.ndarray]:
    base = problem.env.unwrapped
    # Without a display or a backend named for it, MuJoCo's renderer can take the process down.
    drawable = not is_mujoco(base) or base.render_mode or "MUJOCO_GL" in os.environ
    if not drawable or "rgb_array" not in base.metadata.get("render_modes", ()):
        return {}
    frames = {}
    for step, state in states.items():
        problem.world.simulator.close()
        env = locator.open(state)
        env.unwrapped.render_mode = "rgb_array"
        try:
            frames[step] = np.array(env.unwrapped.render(), np.uint8)
        except Exception:  # pictures are a courtesy, and rendering needs packages and drivers that may be missing
            return {}
    return frames


def _surprise(problem: Problem, fits: FitCache, view: View) -> np.ndarray | None:
    """How many standard deviations each reading lies from what the conditional expects, given all the others."""
    features, fitted = problem.features, fits.conditional
    (steps, width), count = view.rows.shape, len(features)
    if fitted.name == "empirical" or steps * width * count * _SURPRISE_DRAWS > _SURPRISE_NUMBERS:
        return None
    rng, surprise = np.random.default_rng(problem.seed("surprise")), np.zeros((steps, count))
    floor = 0.05 * fitted.visits[0].rows[:, :width].std(axis=0, dtype=float) + 1e-12
    for feature in range(count):
        own = features.owner == feature
        observed = np.tile(~own, (steps, 1))
        models = (fitted.replicates[draw % len(fitted.replicates)] for draw in range(_SURPRISE_DRAWS))
        draws = np.array([fill_in(model, view.rows, view.legal, observed, rng)[0][:, own] for model in models], float)
        scores = (view.rows[:, own] - draws.mean(axis=0)) / np.hypot(draws.std(axis=0, ddof=1), floor[own])
        surprise[:, feature] = scores[:, 0] if own.sum() == 1 else np.sqrt(np.square(scores).mean(axis=1))
    return surprise
