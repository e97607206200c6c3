"""Tiny folders, laid out as RL Zoo writes them."""

from collections import OrderedDict

import numpy as np
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


def normalizer(env, mean=0.5, var=4.0):
    wrapper = VecNormalize(DummyVecEnv([lambda: env]), training=False)
    wrapper.obs_rms.mean[:], wrapper.obs_rms.var[:], wrapper.obs_rms.count = mean, var, 1e4
    wrapper.ret_rms.var = np.float64(25)
    return wrapper


def agent_for(env):
    """The same untrained agent at every call, with weights large enough for its readings to matter."""
    model = PPO("MlpPolicy", env, seed=0, n_steps=64, policy_kwargs={"net_arch": [4], "ortho_init": False})
    model.policy.set_training_mode(False)
    return model


def zoo_folder(root, env, env_id, args=(), model=None, **config):
    run = root / "ppo" / f"{env_id}_1"
    (run / env_id).mkdir(parents=True)
    model = model or agent_for(env)
    model.save(run / f"{env_id}.zip")
    if statistics := model.get_vec_normalize_env():
        statistics.save(run / env_id / "vecnormalize.pkl")
    args = {"algo": "ppo", "env": env_id, "env_kwargs": None, "gym_packages": []} | dict(args)
    for name, settings in (("args.yml", args), ("config.yml", {"policy": "MlpPolicy"} | config)):
        (run / env_id / name).write_text(yaml.dump(OrderedDict(settings)))
    return run
