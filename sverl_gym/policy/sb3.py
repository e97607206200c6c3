"""Reading a model or policy of Stable-Baselines3 or sb3-contrib."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Layout
from sverl_gym.policy.calling import PrivateAgent
from sverl_gym.policy.heads import Heads, Reading
from sverl_gym.policy.plain import plain_policies
from sverl_gym.policy.policy import Policy
from sverl_gym.policy.torch_heads import ON_POLICY, Q_LEARNING, SOFT, TorchHeads, family_of, is_stock
from sverl_gym.policy.translation import translate

_PROBES = 32
_UNBOUNDED = 1e30  # envs have written "no bound" both as infinity and as the largest float
_WEIGHTS_PER_MICROSECOND = 50_000
_PIXELS_PER_MICROSECOND = 40


def is_sb3(agent: Any) -> bool:
    return isinstance(agent, BaseAlgorithm | BasePolicy)


def sb3_policies(
    agent: Any,
    layout: Layout,
    actions: Actions,
    deterministic: bool,
    device: str,
    declared: tuple[spaces.Space, spaces.Space],
) -> Iterator[Policy]:
    """The ways to ask the agent: in NumPy if its networks are standard, through torch, and through `predict`.

    An agent that chooses its actions in a way of its own is asked only in the last way, and still lends its critic.
    """
    original = agent.policy if isinstance(agent, BaseAlgorithm) else agent
    check_spaces(original.observation_space, original.action_space, *declared)
    actions = actions.from_zero()  # SB3 hands the env an index, whatever the space's `start`
    if not all(parameter.isfinite().all() for parameter in original.parameters()):
        raise InputError(
            "The agent's weights hold NaN or infinity, so it would give NaN actions. Its training diverged."
        )
    facts: dict[str, Any] = {
        "name": type(agent).__name__,
        "gamma": getattr(agent, "gamma", None),
        "expects_normalization": _expects_normalization(agent),
    }
    if family := family_of(original):
        network = _private_network(original, device)
        sampled = not deterministic and family in ON_POLICY + SOFT
        reference = TorchHeads(network, layout, with_spread=sampled and actions.continuous)
        probes = layout.random_rows(_PROBES, np.random.default_rng(0))
        standard = _predicts_as_usual(agent, reference, actions, probes)
        translated = translate(reference, probes) if standard and device == "cpu" else None
        epsilon = getattr(agent, "exploration_rate", 0.0) if family in Q_LEARNING and not deterministic else 0.0
        routes: list[tuple[Heads | None, str]] = [
            (translated, "its network in NumPy"),
            (reference, "its network in torch"),
        ]
        for heads, route in routes:
            if heads is not None:
                reading = _reading(reference, actions, heads, sampled, epsilon)
                facts["state_critic"], facts["action_critic"] = _critics(reading, family)
                if standard:
                    memory = reference.memory_size
                    yield Policy(
                        actions, cost=_cost(heads), actor=reading.decide, memory_size=memory, route=route, **facts
                    )
    yield from (replace(policy, **facts) for policy in plain_policies(agent, layout, actions, deterministic))


def check_spaces(
    trained_observations: spaces.Space, trained_actions: spaces.Space, observations: spaces.Space, actions: spaces.Space
) -> None:
    """Refuse an env whose spaces are not those that the agent was trained on."""
    if not _same_space(trained_observations, observations, bounds=False):
        problem, cure = f"on observations {trained_observations}, and the env shows {observations}", ""
    elif not _same_space(trained_actions, actions, bounds=True):
        problem, cure = f"with actions {trained_actions}, and the env takes {actions}", ""
    elif not _same_space(trained_observations, observations, bounds=True):
        problem = f"on observations {trained_observations}, and the env's have other bounds, {observations}"
        cure = (
            " If the observations do mean the same, load the agent with "
            'custom_objects={"observation_space": env.observation_space}.'
        )
    else:
        return
    raise InputError(
        f"The agent and the env do not match: the agent was trained {problem}. Pass the env with the arguments and "
        f"wrappers that it had in training.{cure}"
    )


def _same_space(trained: Any, given: Any, bounds: bool) -> bool:
    if isinstance(trained, spaces.Dict) and isinstance(given, spaces.Dict):
        keys = set(trained.spaces)
        return keys == set(given.spaces) and all(_same_space(trained[key], given[key], bounds) for key in keys)
    if not isinstance(trained, spaces.Box) or not isinstance(given, spaces.Box):
        sizes: Any = ((getattr(trained, name, None), getattr(given, name, None)) for name in ("n", "nvec", "start"))
        return trained.shape == given.shape and all(np.array_equal(*pair) for pair in sizes)
    if is_image_space(trained):  # SB3 moves the channels to the front by itself
        return is_image_space(given) and trained.shape in (given.shape, (given.shape[2], *given.shape[:2]))
    if trained.shape != given.shape:
        return False
    ours, theirs = (np.clip(np.array([box.low, box.high], float), -_UNBOUNDED, _UNBOUNDED) for box in (trained, given))
    return not bounds or np.allclose(ours, theirs)


def _private_network(policy: Any, device: str) -> Any:
    private = PrivateAgent(policy)
    if private.frozen is None:
        raise InputError(
            f"The agent's policy ({type(policy).__name__}) cannot be pickled, so it cannot be copied. Remove what "
            "holds a lock, file or connection from it, or pass a function that calls its predict."
        )
    private.agent.set_training_mode(False)
    try:
        return private.agent.to(device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The agent cannot be moved to device={device!r}: {error}") from None


def _predicts_as_usual(agent: Any, reference: TorchHeads, actions: Actions, probes: np.ndarray) -> bool:
    """Whether SB3's own code leads from the heads to the action, and the heads do give `predict`'s actions."""
    network = reference.policy
    actor = getattr(network, "actor", network)
    methods = [agent.predict, network.predict, network._predict]
    methods += [part._predict for part in network.children() if isinstance(part, BasePolicy)]
    methods += [actor.forward] if reference.family in (*SOFT, "ars") else []
    methods += [type(actor.action_dist)] if hasattr(actor, "action_dist") else []
    if not all(map(is_stock, methods)):
        return False
    theirs = network.predict(reference.layout.decode_batch(probes.copy()), deterministic=True)[0]
    greedy_heads = TorchHeads(network, reference.layout, with_spread=False)
    ours = _reading(reference, actions, greedy_heads, False, 0.0).decide(probes, None, None, None)[0]
    chosen = ours.sample(np.random.default_rng(0)) - actions.start
    agree = np.isclose(chosen, np.reshape(theirs, chosen.shape), rtol=1e-4, atol=1e-4).all(axis=1)
    return bool(agree.mean() > 0.9)  # rounding can break a near tie either way


def _reading(reference: TorchHeads, actions: Actions, heads: Heads, sampled: bool, epsilon: float) -> Reading:
    network, family = reference.policy, reference.family
    distribution = getattr(getattr(network, "actor", network), "action_dist", None)
    squashed = "Squashed" in type(distribution).__name__ or getattr(distribution, "bijector", None) is not None
    return Reading(
        heads,
        actions,
        sampled,
        float(epsilon),
        masks=family == "maskable",
        tanh=squashed,
        scaled=network.squash_output,
        pessimistic=family == "sac",
    )


def _critics(reading: Reading, family: str | None) -> tuple[Any, Any]:
    if family in ON_POLICY:
        return reading.state_value, None
    if family in Q_LEARNING:
        return reading.q_of_best_action, reading.q_of_each_action
    return (None, None) if family == "ars" else (reading.q_of_own_action, reading.q_of_given_action)


def _cost(heads: Any) -> float:
    if not isinstance(heads, TorchHeads):
        return 0.1 + sum(layer.weight.size for layer in (*heads.body, heads.scores)) / _WEIGHTS_PER_MICROSECOND
    parameters = heads.policy.named_parameters()
    weights = sum(p.numel() for name, p in parameters if "target" not in name and not name.startswith("critic"))
    return 1.0 + weights / _WEIGHTS_PER_MICROSECOND + float(heads.layout.columns.pixel.sum()) / _PIXELS_PER_MICROSECOND


def _expects_normalization(agent: Any) -> bool | None:
    """What the last observations that a model keeps from training say about VecNormalize."""
    if not isinstance(agent, BaseAlgorithm):
        return None
    if (live := agent.get_vec_normalize_env()) is not None:
        return True if live.norm_obs else None
    seen, raw = agent._last_obs, agent._last_original_obs
    if not isinstance(agent, OffPolicyAlgorithm):
        return raw is not None if raw is not None or agent.num_timesteps else None
    # Off-policy models always keep both, so only a difference in kind tells.
    space = agent.observation_space
    if not isinstance(space, spaces.Box) or not isinstance(seen, np.ndarray) or not isinstance(raw, np.ndarray):
        return None
    if seen.shape != raw.shape or np.array_equal(seen, raw):
        return None

    def far_outside(observations: np.ndarray) -> bool:
        low, high = space.low.astype(float), space.high.astype(float)
        return bool((np.abs(observations - np.clip(observations, low, high)) > 0.1 * (high - low)).any())

    return True if seen.dtype != raw.dtype or (far_outside(seen) and not far_outside(raw)) else None
