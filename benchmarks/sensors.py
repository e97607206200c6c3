"""Whether the answers hold up: dropped sensors under `evaluate_policy`, chaos, and a planted fault."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents, timed
from sverl_gym import plots

FAULT_STEP, FAULTY, OFFSET = 80, "angle", 0.4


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
        _planted_fault(settings)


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


class _Offset(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, column: int) -> None:
        super().__init__(env)
        self.column, self.steps = column, 0

    def observation(self, observation: Any) -> Any:
        self.steps += 1
        return observation + np.float32(OFFSET * (self.steps > FAULT_STEP)) * (np.arange(8) == self.column)


def _planted_fault(settings: Settings) -> None:
    for pretrained in shared_agents(settings, "ppo-LunarLander-v3"):
        explainer, rows = sv.Explainer(pretrained.agent, pretrained.env, seed=0, progress=False), []
        for seed in range(3):
            env = sv.Recorder(_Offset(gym.make("LunarLander-v3"), explainer.feature_names.index(FAULTY)))
            (observation, _), over = env.reset(seed=seed), False
            while not over:
                observation, _, *ends, _ = env.step(pretrained.agent.predict(observation, deterministic=True)[0])
                over = any(ends)
            episode = explainer.explain_episode(env, key_steps=0 if seed else 3)
            surprise = np.abs(episode.surprise)
            before, after = (part.mean(axis=0) for part in np.split(surprise[: FAULT_STEP + 20], [FAULT_STEP]))
            column = explainer.feature_names.index(FAULTY)
            rows.append((seed, float(before[column]), float(after[column]), explainer.feature_names[after.argmax()]))
            if not seed:
                plots.figure(episode, "timeline").savefig(settings.out / "planted-fault.png", dpi=90)
        header = ["Episode", "Its surprise before", "In the next 20 steps", "Most surprising feature then"]
        settings.table(f"LunarLander with {OFFSET} added to the {FAULTY} from step {FAULT_STEP}", header, rows)
