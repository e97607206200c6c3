"""Trying other actions along an episode: what each would have earned, solved or played."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.errors import ModelError
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.games.setting import ROLLING_OUT
from sverl_gym.rollouts.acting import View, is_legal, random_actions
from sverl_gym.rollouts.engine import Plan, finite_returns, roll_out
from sverl_gym.rollouts.starts import Starts
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.shapley.estimates import mean_and_error
from sverl_gym.simulator import Start

_SCREENING, _NARROWING, _CONFIRMING, _DECIDING = 5e6, 2e6, 2e6, 4e6
"""The work of each stage. Screening takes up to three times its own, if that covers every step."""
_NARROWED, _FEWEST_STEPS, _MOST_ACTIONS, _RANDOM_ACTIONS = 24, 8, 128, 3


@dataclass
class Trial:
    """The `actions` tried at one step, the one taken first. Tables have a row for each independent repeat."""

    step: int
    actions: np.ndarray
    own: int
    """The column of the agent's own choice. One past the actions is a fresh draw in each repeat."""
    returns: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """As everywhere else: discounted, and with a TimeLimit restarted."""
    rest: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The plain sum of rewards, over the steps that the episode really had left."""
    stands_for: float = 1.0
    """Of the steps whose action need not be the agent's usual one, how many there are for each that is tried."""
    fresh: int = 0
    """So many of the last rows were played after the step had been picked for looking important."""

    @property
    def stakes(self) -> np.ndarray:
        """In each repeat, the best action's return less the worst one's."""
        return self._scored(np.argmax) - self._scored(np.argmin)

    @property
    def better(self) -> int:
        """The best action, judged without the fresh rows."""
        return int(self.returns[: len(self.returns) - self.fresh, : len(self.actions)].mean(axis=0).argmax())

    @property
    def regrets(self) -> np.ndarray:
        return (self.returns[:, self.better] - self.returns[:, 0])[-self.fresh :]

    @property
    def loss(self) -> float:
        """The mean regret, over the steps that the episode really had left."""
        return float((self.rest[:, self.better] - self.rest[:, 0])[-self.fresh :].mean())

    @property
    def may_be_a_mistake(self) -> bool:
        """The regret is too large to dismiss, and too noisy to be sure of."""
        regret, error = mean_and_error(self.regrets)
        return bool(error / 2 < regret < 4 * error)

    def _scored(self, choose: Callable) -> np.ndarray:
        """Each repeat scores the action that the other repeats choose, so that luck is not taken for a stake."""
        table = self.returns[:, : len(self.actions)]
        others = table.sum(axis=0) - table if len(table) > 1 else table
        return table[np.arange(len(table)), choose(others, axis=1)][-self.fresh :]


def solved(mode: ExactMode, states: list[State], taken: np.ndarray) -> tuple[list[Trial], float]:
    """Every legal action at every step."""
    if mode.model.hidden_state:
        raise ModelError("A recorded episode holds hidden state that the model averages over.")
    policy, limit = mode.problem.policy, mode.problem.world.profile.time_limit
    view, trials = mode.view(np.array([state.row for state in states])), []
    values, chances = mode.solver.action_values(view.rows), policy.outputs(view.rows, view.legal)
    for step, action in enumerate((taken - policy.actions.start).tolist()):
        rest = mode.plain_solver.action_values(view.rows[step : step + 1], limit and max(limit - step, 1))[0]
        order = [action, *(other for other in np.flatnonzero(~np.isnan(values[step])) if other != action)]
        tables = [np.append(table[order], chances[step, order] @ table[order])[None] for table in (values[step], rest)]
        own = 0 if chances[step, action] == 1 else len(order)
        trials.append(Trial(step, np.array(order) + policy.actions.start, own, *tables))
    return trials, 0.0


def played(locator: Locator, states: list[State], taken: np.ndarray, key_steps: int) -> tuple[list[Trial], float]:
    """The trials, and the env steps spent. All steps are screened, and those that stand out are tried again."""
    player = _Player(locator, states, taken)
    trials = player.screen()
    if player.noisy:
        player.play(_leading(trials, _NARROWED // 2, _NARROWED // 2), _NARROWING, 2, 32)
        finalists = _leading(trials, max(key_steps + 2, 5), key_steps + 1)
        finalists += [trials[0]] * all(trial.step for trial in finalists)
        player.confirm(finalists, _CONFIRMING)
        if doubtful := [trial for trial in finalists if trial.may_be_a_mistake]:
            player.confirm(sorted(doubtful, key=lambda trial: trial.regrets.mean())[-2:], _DECIDING)
    return trials, player.spent


def _leading(trials: list[Trial], by_regret: int, by_stake: int) -> list[Trial]:
    regrets = np.argsort([-trial.regrets.mean() for trial in trials], kind="stable")[:by_regret]
    stakes = apart([trial.step for trial in trials], np.array([trial.stakes.mean() for trial in trials]), by_stake)
    return [trials[place] for place in sorted({*regrets.tolist(), *stakes})]


def apart(steps: Sequence[int], sizes: np.ndarray, count: int) -> list[int]:
    """The places of the largest sizes. Of steps that are close together, and so much alike, only one counts."""
    chosen, gap = list[int](), steps[-1] // 20
    for place in np.argsort(-sizes, kind="stable").tolist():
        if len(chosen) < count and all(abs(steps[place] - steps[other]) > gap for other in chosen):
            chosen.append(place)
    return chosen


class _Player:
    def __init__(self, locator: Locator, states: list[State], taken: np.ndarray) -> None:
        problem, options = locator.problem, locator.problem.options
        self.locator, self.states, self.taken, self.view = locator, states, taken, locator.view(states)
        self.world, self.policy = problem.world, problem.policy
        self.settings = problem.rollout_settings(options.gamma, options.horizon)
        self.noisy = self.world.profile.leaves_to_chance(True) or self.world.profile.jitter
        self.rng, self.spent = np.random.default_rng(problem.seed("stakes")), 0.0
        self.own = self._draw_own(self.view)
        self._starts: dict[int, Starts] = {}

    def screen(self) -> list[Trial]:
        """A few repeats at as many steps as can be afforded, those with an action not the agent's own among them."""
        trials, fewest = [self._trial(step) for step in range(len(self.states))], 1 + self.noisy
        room = self.world.steps(_SCREENING) / (fewest * np.mean([self._cost(trial) for trial in trials]))
        if len(trials) > 3 * room:
            count, unusual = max(int(room), _FEWEST_STEPS), sum(bool(trial.own) for trial in trials)
            foreign = thin(np.flatnonzero([0 < trial.own < len(trial.actions) for trial in trials]), count // 2)
            trials = [trials[step] for step in np.union1d(np.linspace(0, len(trials) - 1, count).astype(int), foreign)]
            stands_for = unusual / max(sum(bool(trial.own) for trial in trials), 1)
            trials = [replace(trial, stands_for=stands_for) for trial in trials]
        starts = self.locator.starts_along([self.states[trial.step] for trial in trials])
        self._starts = {trial.step: start for trial, start in zip(trials, starts, strict=True)}
        self.play(trials, _SCREENING, fewest, 16 if self.noisy else 1)
        return trials

    def confirm(self, trials: list[Trial], work: float) -> None:
        """Add repeats that had no part in picking these trials, and judge them by those alone."""
        before = [len(trial.returns) for trial in trials]
        self.play(trials, work, 12, 128)
        for trial, rows in zip(trials, before, strict=True):
            trial.fresh = len(trial.returns) - rows

    def play(self, trials: list[Trial], work: float, fewest: int, most: int) -> None:
        """Add the same number of repeats to each trial."""
        cost, run = sum(map(self._cost, trials)), current_run()
        repeats, tasks = int(np.clip(self.world.steps(work) / cost, fewest, most)), list[list]([[]])
        for trial in trials:
            if sum(len(job[1].streams) for job in tasks[-1]) >= self.world.lanes_together(self.settings.typical) / 2:
                tasks.append([])
            tasks[-1].append(self._job(trial, repeats))
        run.stage(ROLLING_OUT, self.settings.step_seconds)
        run.expect(repeats * cost)
        seconds, shared = repeats * cost * run.seconds_each, [self.settings.world]
        found = self.settings.workers.map(_play, shared, tasks, seconds=seconds, units=lambda table: table[2].sum())
        tables = np.split(np.hstack(found), np.cumsum([repeats * self._width(trial) for trial in trials])[:-1], axis=1)
        for trial, (returns, rest, steps) in zip(trials, tables, strict=True):
            trial.returns = np.append(trial.returns, returns).reshape(-1, self._width(trial))
            trial.rest = np.append(trial.rest, rest).reshape(trial.returns.shape)
            self.spent += steps.sum()

    def _trial(self, step: int) -> Trial:
        """Every legal action. Where they are too many: those just before and after, zero, and a few at random."""
        actions, legal = self.policy.actions, self.view[step : step + 1].legal
        if actions.discrete and actions.n_outputs <= _MOST_ACTIONS:
            others = actions.start + np.arange(actions.n_outputs)
        else:
            drawn = random_actions(self.policy, _RANDOM_ACTIONS, self.view[[step] * _RANDOM_ACTIONS].legal, self.rng)
            others = np.concatenate([self.taken[max(step - 1, 0) : step + 2], drawn])
            if actions.continuous:
                others = np.concatenate([others, np.clip([0 * others[0]], actions.space.low, actions.space.high)])
        if legal is not None:
            others = others[is_legal(self.policy, others, legal.repeat(len(others), axis=0))]
        own = self.own[[step]]
        known = np.allclose(own, self.taken[step], rtol=1e-4, atol=1e-5) or self.world.profile.random_agent
        listed = np.concatenate([self.taken[[step]], own[: 1 - known], others]).astype(actions.space.dtype)
        listed = listed[np.sort(np.unique(listed.reshape(len(listed), -1), axis=0, return_index=True)[1])]
        return Trial(step, listed, len(listed) if self.world.profile.random_agent else 1 - known)

    def _width(self, trial: Trial) -> int:
        return max(len(trial.actions), trial.own + 1)

    def _cost(self, trial: Trial) -> float:
        """A guess at the env steps of one repeat."""
        profile, length = self.world.profile, len(self.states)
        ahead = self.settings.typical if length == profile.time_limit else length - trial.step + length / 8
        return self._width(trial) * (min(ahead, self.settings.longest) + trial.step * (not profile.copyable))

    def _job(self, trial: Trial, repeats: int) -> tuple[list[Start], Plan, int]:
        starts, _ = self._starts[trial.step].draw(self.world, 0, repeats, self.rng)
        first = np.broadcast_to(trial.actions, (repeats, *trial.actions.shape))
        if trial.own == len(trial.actions):
            first = np.concatenate([first, self._draw_own(self.view[np.full(repeats, trial.step)])[:, None]], axis=1)
        plan = Plan(
            streams=np.repeat(np.arange(repeats), self._width(trial)),
            seed=int(self.rng.integers(2**62)),
            gamma=self.settings.gamma,
            horizon=self.settings.horizon,
            first_actions=first.reshape(-1, *trial.actions.shape[1:]),
            keep_rewards=True,
        )
        return starts, plan, (self.world.profile.time_limit or 2**62) - trial.step

    def _draw_own(self, view: View) -> np.ndarray:
        return self.policy.act(view.rows, self.rng, view.legal, view.memory)[0]


def _play(world: World, jobs: list[tuple[list[Start], Plan, int]]) -> np.ndarray:
    """For each rollout: its return, its rewards over the steps that the episode had left, and its env steps."""
    starts, plans, left = zip(*jobs, strict=True)
    result = roll_out(world, None, [start for some in starts for start in some], Plan.join(plans))
    assert result.rewards is not None
    counted = np.arange(result.rewards.shape[1]) < np.repeat(left, [len(plan.streams) for plan in plans])[:, None]
    return np.array([finite_returns(world, result), (result.rewards * counted).sum(axis=1), result.steps])
