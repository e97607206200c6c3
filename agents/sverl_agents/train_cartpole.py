"""The recipe of `cartpole_ppo`: `python -m sverl_agents.train_cartpole [FILE]`. It takes about a minute on one core."""

import argparse
import io
import zipfile
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sverl_agents.cartpole import MODEL_FILE
from sverl_gym.files import replacing

ENV_ID = "CartPole-v1"
FULL_RETURN = 500
TEST_SEEDS = range(1000, 1020)
LEARNING_RATE, CLIP_RANGE = 1e-3, 0.2


def train(steps: int = 100_000) -> PPO:
    """PPO with the settings that RL Baselines3 Zoo gives for this env. Both rates fall to zero in a straight line."""
    model = PPO(
        "MlpPolicy",
        make_vec_env(ENV_ID, n_envs=8, seed=0),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: LEARNING_RATE * left,
        clip_range=lambda left: CLIP_RANGE * left,
        seed=0,
        device="cpu",
    )
    return model.learn(steps)


def episode_return(model: PPO, seed: int) -> float:
    env = gym.make(ENV_ID)
    observation, _ = env.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
        total, over = total + float(reward), terminated or truncated
    return total


def save(model: PPO, path: Path) -> None:
    """Write the model without its optimiser's state, pickled functions, or anything about this machine."""
    model.policy.optimizer.state.clear()
    model.learning_rate, model.clip_range, model.start_time = LEARNING_RATE, CLIP_RANGE, 0
    logs = ["ep_info_buffer", "ep_success_buffer", "_last_obs", "_last_episode_starts"]
    whole = io.BytesIO()
    model.save(whole, exclude=["lr_schedule", *logs])
    with zipfile.ZipFile(whole) as source, replacing(path) as file, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            if name != "system_info.txt":
                target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=MODEL_FILE, help="default: replace the shipped agent")
    path = parser.parse_args().file
    torch.set_num_threads(1)
    model = train()
    worst = min(episode_return(model, seed) for seed in TEST_SEEDS)
    if worst < FULL_RETURN:
        raise SystemExit(f"The agent scored only {worst:g} on one of the test seeds, so it was not saved.")
    save(model, path)
    print(f"Saved {path}: a return of {FULL_RETURN} on all {len(TEST_SEEDS)} test seeds.")


if __name__ == "__main__":
    main()
