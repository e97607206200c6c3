"""Explaining a whole episode: every step, the other actions that it could have taken, and its odd readings."""

import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import EndlessError, InputError
from sverl_gym.explainer import pipeline, trying, verdicts
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.fitting import FitCache
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.judging.routes import follow
from sverl_gym.randomness import resolve_seed
from sverl_gym.results import EpisodeExplanation, Explanation
from sverl_gym.results.summary import listing
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.masking import fill_in
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.simulator import Recorder, Start
from sverl_gym.simulator.recorder import Tape, tapes
from sverl_gym.simulator.stack import is_mujoco, legal_actions, time_limits
from sverl_gym.simulator.vec_envs import plain_env

_NO_TIME = "`max_seconds` left no time to try other actions, so there are no key steps or mistakes."
_BUDGET_BY_STEP = "`budget` was for each step of the episode."
_UNFINISHED = "The recording stops before the episode's end."
_USUAL_EPISODES = 200
_SURPRISE_DRAWS = 16
_SURPRISE_NUMBERS = 2**26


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


def explain(
    exact: ExactMode, sampled: SampledMode, question: Question, tape: Tape, key_steps: int
) -> EpisodeExplanation:
    problem, run, began = sampled.problem, current_run(), time.perf_counter()
    locator, space, rewards = Locator(problem, many=True), problem.policy.actions.space, np.array(tape.rewards)
    states = [locator.read(snapshot) for snapshot in tape.decisions()]
    actions = np.array([np.reshape(action, space.shape) for action in tape.actions])
    with run.limited(0.7 if key_steps else 1):
        explanation = pipeline.answer(exact, sampled, locator, question, lambda: states)
    if explanation.action is not None:
        explanation = replace(explanation, action=actions - problem.policy.actions.start)
    notes, spent = [*explanation.notes, *[_BUDGET_BY_STEP] * bool(question.budget)], 0.0
    found: dict[str, Any] = {"stakes_steps": (), "stakes": (), "stakes_stderr": (), "key_steps": (), "mistakes": ()}

    def policy_at(step: int) -> Explanation | None:
        if question.kind == "policy":
            return explanation[step]
        with suppress(OutOfTime):
            asked = Question.read(True, kind="policy")
            return pipeline.answer(exact, sampled, Locator(problem), asked, lambda: [states[step]])
        return None

    try:
        if key_steps:
            trials, spent = exact.or_else(
                lambda: trying.solved(exact, states, actions),
                lambda: trying.played(locator, states, actions, key_steps),
            )
            found |= verdicts.tables(trials, rewards, key_steps)
            timed = _ends_with_the_episode(problem, solved=False)
            found["mistakes"] = verdicts.mistakes(trials, problem.policy.actions.start, policy_at, timed)
            if not _ends_with_the_episode(problem, solved=not spent):
                del found["expected_returns"], found["expected_stderr"]
            elif tape.ended:
                chance = problem.world.profile.random_steps or problem.world.profile.jitter
                found["outcome"] = verdicts.outcome(trials, rewards, _usual_returns(exact), chance)
    except OutOfTime:
        notes += [] if "tried_returns" in found else [_NO_TIME]
    notes += [] if tape.ended else [_UNFINISHED]
    found["env_difference"] = _env_difference(problem, tape, states, actions) if problem.examined else None
    moments = {*found["key_steps"], *(mistake.step for mistake in found["mistakes"][:1])}
    frames = _frames(problem, locator, {step: states[step] for step in sorted(moments)}, tape) if key_steps else {}
    surprise = _surprise(problem, sampled.fits, locator.view(states)) if explanation.method == "sampled" else None
    cost = {"env_steps": explanation.cost["env_steps"] + round(spent), "seconds": time.perf_counter() - began}
    explanation = replace(explanation, notes=tuple(notes), cost={**explanation.cost, **cost})
    return EpisodeExplanation(explanation, actions, rewards, frames=frames, surprise=surprise, seed=tape.seed, **found)


def _ends_with_the_episode(problem: Problem, solved: bool) -> bool:
    """Whether the rollouts tell what was left of the episode: they are not cut short, and its last step is known."""
    profile, options = problem.world.profile, problem.options
    unknown_end = profile.restarts and profile.time_limit is None and bool(time_limits(problem.env))
    return solved or (options.horizon is None and options.gamma == 1 and not unknown_end)


def _env_difference(problem: Problem, tape: Tape, states: list[State], actions: np.ndarray) -> str | None:
    """The first reading that the explainer's env shows otherwise, from the same seed and actions, or else a wrapper."""
    world = problem.world
    if (
        tape.seed is None
        or tape.options
        or world.profile.cycle
        or not (world.profile.repeatable and world.profile.seed_decides)
    ):
        more = list(Counter(tape.before.layers) - Counter(problem.layers)) if tape.before else []
        return f"it also has {listing(more)}" if more else None
    with world.copies.open([Start()], [tape.seed]) as fleet:
        fleet.forgiving = True
        rows = chain(fleet.rows, (outcome[: problem.layout.n_columns] for outcome in follow(fleet, actions)))
        for step, (state, row) in enumerate(zip(states, rows, strict=False)):
            if (differs := ~np.isclose(state.row, row, rtol=1e-5, atol=1e-7)).any():
                column, (theirs, ours) = differs.argmax(), problem.units(np.array([state.row, row]))
                name = problem.features.column_names[column]
                return (
                    f"after the same actions, {name} reads {theirs[column]:.4g} at step {step}, not {ours[column]:.4g}"
                )
    return None


def _usual_returns(exact: ExactMode) -> np.ndarray:
    """The returns of some of the agent's episodes, or just their exact mean."""
    problem, everything = exact.problem, np.ones((1, len(exact.problem.features)), bool)
    states = min(_USUAL_EPISODES * problem.occupancy.mean_length, problem.occupancy.most_states / 4)
    return exact.or_else(
        lambda: exact.episode_returns(everything)[0], lambda: problem.occupancy.at_least(int(states)).returns
    )


def _frames(problem: Problem, locator: Locator, states: dict[int, State], tape: Tape) -> dict[int, np.ndarray]:
    """Pictures of these steps, and of the episode's end under the step after its last."""
    base = problem.env.unwrapped
    # Without a display or a backend named for it, MuJoCo's renderer can take the process down.
    drawable = not is_mujoco(base) or base.render_mode or "MUJOCO_GL" in os.environ
    if not drawable or "rgb_array" not in base.metadata.get("render_modes", ()):
        return {}
    frames = {}
    for step in (*states, len(tape.actions)):
        problem.world.simulator.close()
        try:
            env = locator.open(states[step]) if step in states else _ended(problem, tape)
            env.unwrapped.render_mode = "rgb_array"
            frames[step] = np.array(env.unwrapped.render(), np.uint8)
        except Exception:  # pictures are a courtesy, and rendering needs packages and drivers that may be missing
            break
    return frames


def _ended(problem: Problem, tape: Tape) -> gym.Env:
    copies, replay = problem.world.copies, tape.replay()
    env = tape.before.thaw() if tape.before and not copies.long_lived else copies.new(tape.seed)
    replay.act(env, replay.reset(env))
    return env


def _surprise(problem: Problem, fits: FitCache, view: View) -> np.ndarray | None:
    """How many standard deviations each reading lies from what the conditional expects, given all the others."""
    if not (fitted := fits.fitted):
        return None
    features = problem.features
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
