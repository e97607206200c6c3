"""`sverl paper`: Figures 2 to 9 of Beechey, Smith and Şimşek (2023), solved exactly, beside their published values."""

import json
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import sverl_envs  # noqa: F401 (registers the domains)
import sverl_gym as sv
from sverl_agents import OptimalAgent
from sverl_gym.cli import paper_figures as draw
from sverl_gym.cli.paper_figures import Panel
from sverl_gym.files import replacing

_TITLES = {
    "performance": "Local SVERL-P",
    "value": "Shapley values of the value function",
    "q": "Shapley values of Q for the optimal action",
    "policy": "Shapley values of the probability of the optimal action",
}
_MINES = (7, 10)


class Domain:
    """One of the paper's domains, with its optimal agent."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.env = gym.make("Taxi-v4" if name == "Taxi" else f"sverl/{name}-v0")
        # The authors' Taxi agent is optimal for this discount, though the returns that they explain have none.
        self.agent = OptimalAgent(self.env, 0.99 if name == "Taxi" else 1.0)
        self.explainer = sv.Explainer(self.agent, self.env, method="exact", seed=0, progress=False)

    def published(self, kind: str) -> tuple[list[list[int]], list[np.ndarray]]:
        entries = json.loads(Path(__file__).with_name("paper_values.json").read_text("utf-8"))[f"{self.name} {kind}"]
        return [state for state, _ in entries], [np.array(values) for _, values in entries]

    def observations(self, states: list[list[int]]) -> np.ndarray:
        return (
            np.ravel_multi_index(tuple(np.transpose(states)), (5, 5, 5, 4)) if self.name == "Taxi" else np.array(states)
        )

    def panel(self, kind: Any) -> Panel:
        """Our values at the published states, which are also printed beside the authors'."""
        states, published = self.published(kind)
        result = self.explainer.explain_many(self.observations(states), kind=kind)
        values = result.values
        if values.ndim == 3:
            best = self.agent.action_probs(self.observations(states)).argmax(1)
            values = values[np.arange(len(states)), :, best]
        rows = getattr(self.env.unwrapped, "board_shape", (1,))[0]
        print(f"\n  {_TITLES[kind]} ({'cells' if rows > 1 else ', '.join(result.feature_names)})")
        for state, ours, theirs in zip(states, values, published, strict=True):
            label = f"state {states.index(state) + 1}" if rows > 1 else str(tuple(state))
            _compare([label] + [""] * (rows - 1), ours.reshape(rows, -1), theirs.reshape(rows, -1))
        print(f"    largest gap {np.abs(values - published).max():.4f}")
        return Panel(_TITLES[kind], result.feature_names, states, values, np.array(published))


def run(out: Path) -> None:
    """Print our values and the published ones, and draw the figures into the folder `out`."""
    out.mkdir(parents=True, exist_ok=True)
    print("Exact values are on the left of each |. On its right are the Monte Carlo estimates that Beechey, Smith and")
    print("Simsek published with 'Explaining Reinforcement Learning with Shapley Values' (ICML 2023).")
    domains: dict[str, Domain] = {}
    for number, name, make in [
        (2, "GridworldA", lambda d: draw.bars(d.panel("q"), d.panel("performance"))),
        (3, "TicTacToe", lambda d: draw.boards(d.env.unwrapped, d.panel("value"), d.panel("performance"))),
        (4, "GridworldB", _gridworld_b),
        (5, "Minesweeper", _minesweeper),
        (6, "Taxi", lambda d: draw.bars(d.panel("performance"), d.panel("value"))),
        (7, "GridworldD", _gridworld_d),
        (8, "GridworldC", lambda d: draw.bars(d.panel("performance"), d.panel("policy"))),
        (9, "Minesweeper", _appendix_b),
    ]:
        print(f"\nFigure {number}: {name}", flush=True)
        if name not in domains:
            domains[name] = Domain(name)
        figure = make(domains[name])
        figure.suptitle(f"Figure {number}: {name}", fontweight="bold")
        with replacing(out / f"figure-{number}.png") as file:
            figure.savefig(file, format="png", dpi=80)
    print(f"\nThe figures are in {out}.")


def _gridworld_b(domain: Domain) -> draw.Figure:
    figure = draw.bars(domain.panel("performance"), domain.panel("value"))
    print("\n  Global SVERL-P (x, y)")
    _compare(["overall"], domain.explainer.explain().values[None], np.array([[1.43, 0.64]]))
    print("    An erratum: the published pair has the occupancies of the two start states, 1/7 and 2/7, swapped.")
    return figure


def _minesweeper(domain: Domain) -> draw.Figure:
    print("  The authors' agent was Q-learned and ours is optimal, so only the pattern can match.")
    return draw.boards(domain.env.unwrapped, domain.panel("performance"), domain.panel("value"))


def _gridworld_d(domain: Domain) -> draw.Figure:
    names = domain.panel("performance").feature_names
    domain.panel("value")
    states = np.array([state for _, state in domain.env.get_wrapper_attr("initial_states")()])
    local, value = (domain.explainer.explain_many(states, kind=kind).values for kind in ("performance", "value"))
    print(f"\n  Over all {len(states)} states, the two correlate at {np.corrcoef(local.flat, value.flat)[0, 1]:.2f}.")
    return draw.scatter(names, value, local)


def _appendix_b(domain: Domain) -> draw.Figure:
    """Test why mines get negative SVERL-P: does seeing that a cell is unopened make the agent likelier to open it?"""
    states, published = domain.published("policy")
    values = domain.explainer.explain_many(np.array(states), kind="policy").values
    own_effects: dict[tuple[int, int], float] = {}
    for number, (state, ours, theirs) in enumerate(zip(states, values, published, strict=True), start=1):
        cells = np.flatnonzero(np.array(state) < 0).tolist()
        print(f"\n  Shapley values of the policy in state {number} (cells {', '.join(map(str, cells))})")
        _compare([f"open cell {cell}" for cell in cells], ours[np.ix_(cells, cells)].T, theirs)
        own_effects |= {(number, cell): ours[cell, cell] for cell in cells}
    print("\n  Appendix B: does seeing that a cell is unopened raise the probability of opening it?")
    raised = sum(effect > 0 for effect in own_effects.values())
    print(f"    It does for {raised} of the {len(own_effects)} unopened cells.")
    mines = [own_effects[2, cell] for cell in _MINES]
    verdict = "holds" if min(mines) > 0 else "fails"
    print(f"    For the two mines of state 2 it adds {mines[0]:.4f} and {mines[1]:.4f}, so the hypothesis {verdict}.")
    return draw.choices(domain.env.unwrapped, states, values)


def _compare(labels: list[str], ours: np.ndarray, theirs: np.ndarray) -> None:
    for label, *sides in zip(labels, ours, theirs, strict=True):
        print(f"    {label:<14}" + "  |".join("".join(f"{value:z9.4f}" for value in side) for side in sides))
