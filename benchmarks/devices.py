"""Every path that runs in torch, on the CPU and on a CUDA device, and agents that live on that device."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC

import sverl_gym as sv
from benchmarks.harness import Settings, timed
from sverl_agents import cartpole_ppo
from sverl_envs import linear_values
from sverl_envs.linear_control import LinearAgent

QUIET: dict[str, Any] = {"seed": 0, "n_jobs": 1, "progress": False}
ENV = "sverl/LinearControl-v0"


def run(settings: Settings) -> None:
    if not torch.cuda.is_available():
        print("There is no CUDA device here.")
        return
    torch.zeros(1, device="cuda")
    jobs: dict[str, Callable[[str], float]] = {
        "VAE, relative error": partial(_conditional, "vae"),
        "Surrogate, relative error": partial(_conditional, "surrogate"),
        "`amortise` and its module, relative error": _amortised,
        "Learned filler and its module, return": _filler,
        "An MLP agent, largest value": _mlp,
        "A CNN agent on 84 x 84 pixels, norm of the values": _cnn,
    }
    rows = [(name, *timed(job, "cpu"), *timed(job, "cuda")) for name, job in jobs.items()]
    settings.table(f"On {torch.cuda.get_device_name()}", ["Path", "CPU", "Seconds", "GPU", "Seconds"], rows)
    agents = [(PPO, "MlpPolicy", "CartPole-v1"), (DQN, "MlpPolicy", "CartPole-v1"), (SAC, "MlpPolicy", "Pendulum-v1")]
    rows = [_resident(settings, *one) for one in [*agents, (RecurrentPPO, "MlpLstmPolicy", "CartPole-v1")]]
    header = ["Agent", "Distance from its twin on the CPU, in errors", 'With `device="cuda"`', "Stays on the GPU"]
    settings.table("Agents trained on the GPU", header, rows)
    rows = [
        ("A function that samples on the GPU repeats with the seed", _sampler_repeats()),
        ('`n_jobs` changes nothing under `device="cuda"`', _workers_agree()),
        ("The callback leaves training on the GPU as it was", _training_is_untouched()),
    ]
    settings.table("Random numbers on the GPU", ["Claim", "Holds"], rows)


def _error(explain: Callable[[np.ndarray], np.ndarray]) -> float:
    states = np.array([gym.make(ENV).reset(seed=seed)[0] for seed in range(20)])
    truth = np.array([linear_values.policy_values(state) for state in states])
    return float(np.linalg.norm(explain(states) - truth) / np.linalg.norm(truth))


def _conditional(name: Any, device: str) -> float:
    explainer = sv.Explainer(LinearAgent(), ENV, conditional=name, device=device, **QUIET)
    return _error(lambda states: explainer.explain_many(states, kind="policy").values)


def _amortised(device: str) -> float:
    fast = sv.Explainer(LinearAgent(), ENV, device=device, **QUIET).amortise(budget=2e6, tolerance=0)
    return _error(lambda states: fast.to_torch().to(device)(torch.tensor(states, device=device)).numpy(force=True))


def _filler(device: str) -> float:
    choice = sv.Explainer(cartpole_ppo(), "CartPole-v1", device=device, **QUIET).select_features(fill="learned")
    states = np.float32(0.05 * np.random.default_rng(0).standard_normal((8, 4)))
    filled = choice.filler.to_torch().to(device)(torch.tensor(states, device=device)).numpy(force=True)
    np.testing.assert_allclose(filled, choice.filler(states), atol=1e-3)
    return choice.mean


def _mlp(device: str) -> float:
    return float(sv.explain(cartpole_ppo(), "CartPole-v1", device=device, **QUIET).values.max())


def _cnn(device: str) -> float:
    env, space = gym.make("sverl/DrawnMaze-v0"), gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    places = np.arange(84) * 30 // 84
    env = gym.wrappers.TransformObservation(env, lambda seen: seen[places][:, places], space)
    agent, state = PPO("CnnPolicy", env, seed=0, device="cpu"), env.reset(seed=0)[0]
    result = sv.explain(agent, env, state, kind="value", n_states=2000, budget=40_000, device=device, **QUIET)
    return float(np.linalg.norm(result.values))


def _resident(settings: Settings, algorithm: Any, policy: str, env: str) -> tuple[str, float, float, bool]:
    agent = algorithm(policy, env, seed=0, device="cuda").learn(1000)
    agent.save(path := settings.out / "resident.zip")
    sizes = {"n_states": 4000, "budget": 40_000, **QUIET}
    twin = sv.explain(sv.load(path, env)[0], env, **sizes)
    results = [sv.explain(agent, env, device=device, **sizes) for device in ("cpu", "cuda")]
    gaps = [np.linalg.norm(one.values - twin.values) / (np.linalg.norm(twin.error) or 1) for one in results]
    return algorithm.__name__, float(gaps[0]), float(gaps[1]), all(p.is_cuda for p in agent.policy.parameters())


def _sampler_repeats() -> bool:
    network = copy.deepcopy(cartpole_ppo().policy).cuda()

    def act(observation: np.ndarray) -> torch.Tensor:
        return network(torch.as_tensor(observation, device="cuda")[None])[0][0]

    before, sizes = torch.cuda.get_rng_state(), {"n_states": 2000, "budget": 2000, **QUIET}
    one, other = (sv.explain(act, "CartPole-v1", kind="policy", **sizes).values for _ in range(2))
    return np.array_equal(one, other) and torch.equal(before, torch.cuda.get_rng_state())


def _workers_agree() -> bool:
    options = {**QUIET, "device": "cuda", "n_states": 32_000, "budget": 5_000_000}
    one, other = (sv.explain(cartpole_ppo(), "CartPole-v1", **options | {"n_jobs": n}).values for n in (1, 2))
    return np.array_equal(one, other)


def _training_is_untouched() -> bool:
    callback = sv.ExplainCallback(every=2000, seed=0, deterministic=False)
    plain, watched = (
        PPO("MlpPolicy", "CartPole-v1", seed=0, device="cuda").learn(6000, one).policy.parameters_to_vector()
        for one in (None, callback)
    )
    return len(callback.history) == 3 and np.array_equal(plain, watched)
