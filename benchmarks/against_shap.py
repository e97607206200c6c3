"""Against shap, on the one question that both answer: the marginal policy game, with the same 100 background rows."""

import warnings
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import shap
from gymnasium.spaces import Discrete
from threadpoolctl import threadpool_limits

import sverl_gym as sv
from benchmarks.harness import Pretrained, Settings, shared_agents, timed

AGENTS = ("ppo-CartPole", "ppo-LunarLander-v3", "trpo-Hopper", "sac-HalfCheetah", "a2c-Bipedal", "trpo-Ant")
BACKGROUND, FRESH = 100, 100
MOST_EXACT_FEATURES = 11
EVALUATIONS = (50_000, 200_000)
REFERENCE_EVALUATIONS = 4_000_000


def run(settings: Settings) -> None:
    warnings.filterwarnings("ignore", module="shap|sklearn")
    exact, sampled, panels = [], [], {}
    with threadpool_limits(1):
        for pretrained in shared_agents(settings, *(AGENTS[:1] + AGENTS[4:5] if settings.quick else AGENTS)):
            case = _Case(pretrained, 1 if settings.quick else 3)
            if case.n <= MOST_EXACT_FEATURES:
                exact.append((pretrained.name, case.n, *case.exact_times()))
                continue
            panels[pretrained.name] = curves = case.curves()
            scores = {name: float(np.min(np.multiply(*curve))) for name, curve in curves.items()}
            ours, *theirs = scores.values()
            sampled.append((pretrained.name, case.n, ours, *theirs, min(theirs) / ours))
    header = [
        "Agent",
        "Features",
        "Milliseconds, ours",
        "shap Exact",
        "Ratio",
        "For 50 states at once",
        "Largest difference",
    ]
    settings.table("Where shap is exact, one core", header, exact)
    header = ["Agent", "Features", "Ours", "shap Kernel", "shap Permutation", "Ratio to the better"]
    settings.table("Squared error times seconds against shap, one core", header, sampled)
    if panels:
        settings.plot("Against shap", panels, cost="seconds", error="relative squared error")


class _Case:
    def __init__(self, pretrained: Pretrained, n_states: int) -> None:
        self.pretrained = pretrained
        player, rng = sv.Explainer(pretrained.agent, pretrained.env), np.random.default_rng(0)
        seen = np.array([state.observation for seed in range(3) for state in player.record(seed)])
        self.background, self.fresh, others = np.split(rng.permutation(seen), [BACKGROUND, BACKGROUND + FRESH])
        self.states = others[:n_states]
        self.n = seen.shape[1]

    def policy(self, rows: np.ndarray) -> np.ndarray:
        """The agent, called on whole batches, which is the best that shap can be given."""
        actions, space = self.pretrained.agent.predict(rows, deterministic=True)[0], self.pretrained.env.action_space
        return np.eye(space.n)[actions] if isinstance(space, Discrete) else actions

    def ours(self, seed: int) -> sv.Explainer:
        options = {"states": self.background, "conditional": "marginal", "n_jobs": 1, "progress": False}
        explainer = sv.Explainer(self.pretrained.agent, self.pretrained.env, seed=seed, **options)
        explainer.explain(self.background[0], kind="policy", budget=20_000)
        return explainer

    def exact_times(self) -> tuple[float, ...]:
        ours, theirs = self.ours(0), shap.ExactExplainer(self.policy, self.background)
        calls = [lambda x: ours.explain(x, kind="policy").values, lambda x: theirs(x[None], silent=True).values[0]]
        difference = np.abs(calls[0](self.states[0]) - calls[1](self.states[0])).max()
        # Each state is asked about once, as an explainer remembers its answers.
        singles, batch = np.split(self.fresh, 2)
        mine, other = 1e3 * np.median([[timed(call, x)[1] for call in calls] for x in singles], axis=0)
        in_a_batch = timed(theirs, batch, silent=True)[1] / timed(ours.explain_many, batch, kind="policy")[1]
        return float(mine), float(other), float(other / mine), in_a_batch, float(difference)

    def curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Seconds and squared errors by method. The reference has twenty times our larger budget."""
        runs = defaultdict(list)
        for seed, state in enumerate(self.states):
            truth = self.ours(99).explain(state, kind="policy", budget=REFERENCE_EVALUATIONS, tolerance=0).values
            for evaluations in EVALUATIONS:
                for name, method in self._methods(seed).items():
                    method(self.fresh[0], EVALUATIONS[0])  # shap compiles on its first call
                    values, seconds = timed(method, state, evaluations)
                    runs[name].append((seconds, np.square(values - truth).sum() / np.square(truth).sum()))
        shape = len(self.states), len(EVALUATIONS), 2
        return {name: tuple(np.reshape(found, shape).mean(axis=0).T) for name, found in runs.items()}

    def _methods(self, seed: int) -> dict[str, Callable[[np.ndarray, int], np.ndarray]]:
        ours, kernel = self.ours(seed), shap.KernelExplainer(self.policy, self.background)
        permutation = shap.PermutationExplainer(self.policy, self.background, seed=seed)
        return {
            "sverl_gym": lambda x, m: ours.explain(x, kind="policy", budget=m, tolerance=0).values,
            "shap Kernel": lambda x, m: kernel.shap_values(x, nsamples=m // BACKGROUND, l1_reg=False, silent=True),
            "shap Permutation": lambda x, m: permutation(x[None], max_evals=m // BACKGROUND, silent=True).values[0],
        }
