"""The bad actions of an episode, and what its outcome came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sverl_gym.results.frozen import Frozen
from sverl_gym.results.summary import NumberFormat, Table, listing

_LISTED = 5
_WORTH_A_COLUMN = 0.1


@dataclass(frozen=True, eq=False)
class Mistake(Frozen):
    """A step at which `better_action` would have earned `regret` more, with the agent playing on as usual."""

    step: int
    action: int | float | np.ndarray
    better_action: int | float | np.ndarray
    regret: float
    stderr: float
    own: bool = True
    """False if the recording holds an action that the agent would not have taken."""
    pushes: np.ndarray | None = None
    """`(n_features,)`: each feature's share of the agent's preference for its action over the better one."""
    pushes_error: np.ndarray | None = None
    regret_in_episode: float | None = None
    """`regret` restarts a TimeLimit. This counts only the steps that the episode had left, where that is known."""

    def pushed_by(self, names: Sequence[str], most: int = 3) -> list[str]:
        """The features that clearly pushed the agent to its action, the strongest first."""
        if not self.own or self.pushes is None or self.pushes_error is None:
            return []
        least = np.maximum(2 * self.pushes_error, 0.15 * np.abs(self.pushes).max() + 1e-12)
        return [names[index] for index in np.argsort(-self.pushes) if self.pushes[index] > least[index]][:most]


@dataclass(frozen=True)
class Outcome(Frozen):
    """Four parts that add up to the episode's return."""

    typical: float
    """The agent's mean return."""
    start: float
    """How much more it expects from this episode's first state."""
    choices: float
    """What the actions taken earned over the agent's usual ones. It is 0 if the agent always acts alike."""
    luck: float
    typical_stderr: float = 0.0
    start_stderr: float = 0.0
    choices_stderr: float = 0.0
    luck_stderr: float = 0.0
    as_usual: bool = False
    """Whether every action tried was the one that the agent always takes there."""

    def words(self, other_env: bool) -> str:
        write = NumberFormat(self.typical, self.start, self.choices, self.luck, digits=3)
        start, choices, luck = (
            write(getattr(self, name), getattr(self, f"{name}_stderr"), "+") for name in ("start", "choices", "luck")
        )
        chosen = f"the choices made {choices}, and luck {luck}."
        if self.as_usual:
            chosen = f"and luck {luck}. The agent acted as it always does, so its habits count in the first two."
        usual, where = write(self.typical, self.typical_stderr), ", in the recorded env," * other_env
        return f"The agent usually earns {usual}. This start{where} is worth {start}, {chosen}"


def describe(mistakes: Sequence[Mistake], names: Sequence[str], name_action: Callable[..., str]) -> list[str | Table]:
    if not mistakes:
        return ["At no step tried was another action clearly better."]
    write = NumberFormat([mistake.regret for mistake in mistakes], digits=3)
    rows = [
        (
            str(one.step),
            name_action(one.action),
            name_action(one.better_action),
            write(one.regret, one.stderr),
            (listing(pushed) if (pushed := one.pushed_by(names)) else "") if one.own else "(not the agent's choice)",
        )
        for one in mistakes[:_LISTED]
    ]
    words = "At these steps, another action would have earned more. Each regret is for mending that step alone."
    header = ("step", "action", "better", "regret", "pushed to it by")
    shown = [(one.regret, one.regret_in_episode) for one in mistakes[:_LISTED] if one.regret_in_episode is not None]
    if all(abs(left - regret) <= _WORTH_A_COLUMN * regret for regret, left in shown):
        return [words, Table(header, rows)]
    words += " It counts a whole time limit from there. The next column counts only the steps that were left."
    longer = [(*row[:-1], write(left), row[-1]) for row, (_, left) in zip(rows, shown, strict=True)]
    return [words, Table((*header[:-1], "in this episode", header[-1]), longer)]
