"""Every pretrained agent at default settings: the policy in mid-episode, and global SVERL-P."""

import numpy as np
from joblib.externals.loky import get_reusable_executor

import sverl_gym as sv
from benchmarks.harness import Pretrained, Settings, shared_agents, timed

QUICK = ("dqn-MountainCar", "ppo-CartPole")


def run(settings: Settings) -> None:
    times, findings = [], []
    for pretrained in shared_agents(settings, *(QUICK if settings.quick else ())):
        explainer = sv.Explainer(pretrained.agent, pretrained.env, seed=0, progress=False)
        get_reusable_executor().shutdown()
        _, judging = timed(explainer._problem.examine)
        fitted, fitting = timed(getattr, explainer, "fitted")
        episode = explainer.record(0)
        state = episode[min(len(episode) // 3, 100)]
        policy, overall = explainer.explain(state, kind="policy"), explainer.explain()
        seconds = [result.cost["seconds"] for result in (policy, overall)]
        share = 100 * judging / (fitting + seconds[-1])
        times.append(
            (
                pretrained.name,
                len(explainer.feature_names),
                fitted.name,
                judging,
                fitting,
                *seconds,
                share,
                overall.diagnostics["restore"],
            )
        )
        findings.append(
            (pretrained.name, *_returns(pretrained, explainer), *_leaders(overall), _zeros(policy, overall))
        )
        overall.save(settings.out / f"{pretrained.name}-global.json")
    header = [
        "Agent",
        "Features",
        "Conditional",
        "Judge",
        "Collect and fit",
        "Policy",
        "Global",
        "Judge adds, %",
        "Restored by",
    ]
    settings.table("Pretrained agents at default settings, seconds", header, times)
    header = ["Agent", "Published return", "Here", "Leads overall", "Next", "Exactly zero in both"]
    settings.table("Pretrained agents, returns on seeds 0 to 4 and global SVERL-P", header, findings)


def _returns(pretrained: Pretrained, explainer: sv.Explainer) -> tuple[str, str]:
    """The published mean return, and the one that the library's own copy of the agent and env earns."""
    earned = np.mean([sum(explainer.record(seed)[0].tape.rewards) for seed in range(5)])
    return f"{pretrained.mean_return:,.1f}", f"{earned:,.1f}"


def _leaders(result: sv.Explanation) -> list[str]:
    best = np.argsort(-result.values)[:2]
    return [f"{result.feature_names[i]} {result.values[i]:,.0f} ± {result.error[i]:,.0f}" for i in best]


def _zeros(*results: sv.Explanation) -> int:
    return int(
        np.all([(result.values == 0).reshape(len(result.values), -1).all(axis=1) for result in results], 0).sum()
    )
