"""An explanation of every step of one episode."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
lazy import pandas
lazy import shap

from sverl_gym.errors import InputError
from sverl_gym.results import wording
from sverl_gym.results.base import Result
from sverl_gym.results.explanation import Explanation
from sverl_gym.results.mistakes import Mistake, Outcome, describe
from sverl_gym.results.ranking import rank
from sverl_gym.results.storage import PACKED
from sverl_gym.results.summary import NumberFormat, Summary, Table, amount, count

UNUSUAL = 4.0
"""A reading this many standard deviations from what the other features imply is called unusual."""
MOST_ROWS = 12


@dataclass(frozen=True, eq=False, repr=False)
class EpisodeExplanation(Result, tag="EpisodeExplanation"):
    """What drove each step of an episode, and at which steps the choice of action mattered."""

    explanation: Explanation
    """One state for each step."""
    actions: np.ndarray
    rewards: np.ndarray
    stakes_steps: np.ndarray
    """The steps at which other actions were tried."""
    stakes: np.ndarray
    """At each of those steps, the return after the best action tried minus that after the worst."""
    stakes_stderr: np.ndarray
    key_steps: tuple[int, ...]
    frames: Mapping[int, np.ndarray] = field(default_factory=dict, metadata=PACKED)
    """RGB images by step, where the env renders."""
    surprise: np.ndarray | None = None
    """`(n_steps, n_features)`: how far each reading is from what the others imply, in standard deviations."""
    seed: int | None = None
    mistakes: tuple[Mistake, ...] = ()
    """The steps at which another action was clearly better, worst first."""
    tried_actions: np.ndarray | None = None
    """`(len(stakes_steps), k, *action shape)`: the action taken and then the others tried, padded with NaN."""
    tried_returns: np.ndarray | None = None
    """`(len(stakes_steps), k)`: the return from that step on, after each of them."""
    tried_stderr: np.ndarray | None = None
    expected_returns: np.ndarray | None = None
    """At each of `stakes_steps`, the rewards so far plus those that the agent could then expect from the episode."""
    expected_stderr: np.ndarray | None = None
    outcome: Outcome | None = None
    env_difference: str | None = None
    """How the recorded env differs from the explainer's, if it does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        types = {"actions": None, "rewards": float, "stakes_steps": int, "stakes": float, "stakes_stderr": float}
        self._store(**{name: np.asarray(getattr(self, name), dtype) for name, dtype in types.items()})
        steps = len(self.explanation)
        if (
            not len(self.actions) == len(self.rewards) == steps
            or not self.stakes_steps.shape == self.stakes.shape == self.stakes_stderr.shape
            or not all(0 <= step < steps for step in (*self.stakes_steps, *self.key_steps))
            or (self.surprise is not None and self.surprise.shape != self.values.shape[:2])
        ):
            raise InputError(f"The actions, rewards, stakes or surprise do not fit an episode of {steps} steps.")

    @property
    def values(self) -> np.ndarray:
        return self.explanation.values

    @property
    def stderr(self) -> np.ndarray:
        return self.explanation.stderr

    @property
    def model_error(self) -> np.ndarray:
        return self.explanation.model_error

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.explanation.feature_names

    def __len__(self) -> int:
        return len(self.explanation)

    def __getitem__(self, step: int) -> Explanation:
        """The explanation of one step."""
        return self.explanation[step]

    def action_at(self, step: int) -> str:
        """The action taken at a step: its name, or its numbers."""
        return self.action_name(self.actions[step])

    def action_name(self, action: int | np.ndarray) -> str:
        result = self.explanation
        if result.action is not None and result.output_names is not None:
            return result.output_names[int(action) - self.actions[0] + np.asarray(result.action)[0]]
        numbers = [f"{number:z.3g}" for number in np.ravel(action)]
        return ", ".join(numbers[:3]) + (", ..." if len(numbers) > 3 else "")

    def unusual_share(self) -> np.ndarray:
        """`(n_features,)`: the share of steps at which each feature's reading was unusual given the others."""
        if self.surprise is None:
            return np.zeros(len(self.feature_names))
        return (np.abs(self.surprise) > UNUSUAL).mean(axis=0)

    def to_frame(self) -> pandas.DataFrame:
        """A table with a row for each value, indexed by step, feature and output (if several)."""
        return self.explanation.to_frame().rename_axis(index={"state": "step"})

    def to_shap(self) -> shap.Explanation:
        """The values of all steps, for shap's plots."""
        return self.explanation.to_shap()

    def summary(self) -> Summary:
        origin = "" if self.seed is None else f" from seed {self.seed}"
        opening = f"The episode{origin} lasted {count(len(self), 'step')} and earned {amount(self.rewards.sum())}."
        opening += f" {self.outcome.words(bool(self.env_difference))}" if self.outcome else ""
        blocks: list[str | Table] = [opening]
        if self.env_difference:
            priced = " Other actions were tried in the recorded env, so what this costs counts as part of the start."
            blocks.append(
                f"The recorded env is not the explainer's: {self.env_difference}.{priced * bool(self.outcome)}"
            )
        if self.tried_returns is not None:
            blocks += describe(self.mistakes, self.feature_names, self.action_name)
        blocks += [*self._key_steps(), *self._features(), *self._unusual()]
        return Summary("What happened in this episode?", blocks, list(wording.details(self.explanation)))

    def _key_steps(self) -> list[str | Table]:
        if not self.key_steps:
            return ["At no step tried did the choice of action clearly change the return."] if len(self.stakes) else []
        write = NumberFormat(self.stakes)
        stakes = dict(zip(self.stakes_steps, map(write, self.stakes, self.stakes_stderr, strict=False), strict=True))
        rows = [
            (str(step), self.action_at(step), stakes.get(step, ""), rank(self[step].focused(), 2).names[0])
            for step in self.key_steps
        ]
        return [
            f"Of {count(len(self.stakes), 'step')} tried, the most return rode on the choice of action around these:",
            Table(("step", "action", "at stake", "leading feature"), rows),
        ]

    def _features(self) -> list[str | Table]:
        shown = self.explanation.focused()
        ranking = rank(shown, MOST_ROWS)
        sizes = ranking.values.reshape(len(ranking.names), -1).mean(axis=1)
        write = NumberFormat(sizes, digits=3)
        return [
            f"Over all steps, the mean size of each feature's share of {wording.quantity(shown)}:",
            Table(("feature", "mean |value|"), list(zip(ranking.names, map(write, sizes), strict=True))),
        ]

    def _unusual(self) -> list[str | Table]:
        if self.surprise is None:
            return []
        shares, sizes = self.unusual_share(), np.nan_to_num(np.abs(self.surprise))
        rule = f"more than {UNUSUAL:g} standard deviations from what the other features imply"
        if not shares.any():
            return [f"No reading was {rule}."]
        order = [index for index in np.argsort(-sizes.mean(axis=0), kind="stable") if shares[index]][:5]
        rows = [
            (
                self.feature_names[i],
                f"{shares[i]:.1%}",
                str(np.argmax(sizes[:, i] > UNUSUAL)),
                f"{sizes[:, i].max():.1f}",
            )
            for i in order
        ]
        return [
            f"These readings were {rule}. A faulty sensor shows here, with the sound ones that it contradicts, and "
            "so does a rare situation.",
            Table(("feature", "of steps", "first at step", "largest"), rows),
        ]
