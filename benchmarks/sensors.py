"""Whether `select_features` holds up under SB3's `evaluate_policy`, and whether chaos is kept out of local values."""

from __future__ import annotations

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents, timed


def run(settings: Settings) -> None:
    rows = []
    for pretrained in shared_agents(settings, *["ppo-CartPole", "trpo-Hopper"][: 1 if settings.quick else 2]):
        explainer = sv.Explainer(pretrained.agent, pretrained.env, seed=0, progress=False)
        selection, seconds = timed(explainer.select_features, keep=0.95)
        masked = explainer.masked_env(selection.hidden)
        masked.reset(seed=1)
        returns, _ = evaluate_policy(pretrained.agent, masked, 30, return_episode_rewards=True, warn=False)
        ours = f"{selection.mean:,.0f} ± {selection.stderr:,.0f}"
        theirs = f"{np.mean(returns):,.0f} ± {np.std(returns, ddof=1) / np.sqrt(len(returns)):,.0f}"
        rows.append((pretrained.name, ", ".join(selection.hidden), selection.target, ours, theirs, seconds))
    header = ["Agent", "Dropped", "Target", "Confirmed return", "evaluate_policy, 30 episodes", "Seconds"]
    settings.table("Selecting features", header, rows)
    if not settings.quick:
        _chaos(settings)


def _chaos(settings: Settings) -> None:
    for pretrained in shared_agents(settings, "sac-HalfCheetah"):
        env, results = pretrained.env, []
        observation, _ = env.reset(seed=0)
        for _ in range(100):
            observation = env.step(pretrained.agent.predict(observation, deterministic=True)[0])[0]
        explainer, base = sv.Explainer(pretrained.agent, env, seed=0, progress=False), env.unwrapped
        for nudge in (0, 1e-6):
            base.set_state(base.data.qpos + nudge, base.data.qvel)
            results.append(explainer.explain(sv.snapshot(env, base._get_obs())))
        first, second = results
        moves = np.abs(first.values - second.values) / np.hypot(first.stderr, second.stderr)
        row = (float(first.stderr.mean()), float(np.sqrt(np.mean(moves**2))), float(moves.max()))
        header = ["Mean standard error", "Typical move, in standard errors", "Largest of 17"]
        settings.table("HalfCheetah's local values when the state changes by 1e-6", header, [row])
