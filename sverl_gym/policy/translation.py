"""Turning a standard SB3 policy into NumPy heads, and proving that they agree with torch's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import nn

from sverl_gym.features import Layout
from sverl_gym.policy import numpy_heads as net
from sverl_gym.policy.numpy_heads import Dense, NumpyHeads
from sverl_gym.policy.torch_heads import ON_POLICY, SOFT, TorchHeads, is_stock

_TOLERANCE = 1e-4


class _CustomError(Exception):
    """The policy has a part with no NumPy form."""


def translate(reference: TorchHeads, probes: np.ndarray) -> NumpyHeads | None:
    """NumPy heads that match `reference` on the probe rows, or None if any part of the policy is not standard."""
    try:
        _require_stock(reference)
        heads = _translate(reference)
    except _CustomError:
        return None
    return heads if _agree(heads, reference, probes) else None


def _require_stock(reference: TorchHeads) -> None:
    if reference.family == "recurrent":
        raise _CustomError
    for module in reference.policy.modules():
        known = is_stock(type(module)) or type(module).__module__.startswith("torch.nn.")
        patched = any(callable(getattr(type(module), name, None)) for name in vars(module))
        if not known or patched or module._forward_hooks or module._forward_pre_hooks:
            raise _CustomError
        if hasattr(module, "_features_dim") and type(module) not in (FlattenExtractor, CombinedExtractor):
            raise _CustomError


def _translate(reference: TorchHeads) -> NumpyHeads:
    policy, family = reference.policy, reference.family
    critics: list[list[Dense]] = []
    if family in ON_POLICY:
        *body, scores = _layers(policy.mlp_extractor.policy_net, policy.action_net)
        critics = [_layers(policy.mlp_extractor.value_net, policy.value_net)]
    elif family in SOFT:
        *body, scores = _layers(policy.actor.latent_pi, policy.actor.mu)
        critics = [_layers(network) for network in policy.critic.q_networks]
    elif family == "td3":
        *body, scores = _layers(policy.actor.mu)
        critics = [_layers(policy.critic.q_networks[0])]
    elif family == "dqn":
        *body, scores = _layers(policy.q_net.q_net)
    elif family == "qrdqn":
        *body, scores = _layers(policy.quantile_net.quantile_net)
        shape = (-1, policy.n_quantiles, int(policy.action_space.n))  # the mean of quantiles is linear too
        scores = Dense(scores.weight.reshape(shape).mean(axis=1), scores.bias.reshape(shape).mean(axis=1)[0])
    else:
        *body, scores = _layers(policy.action_net)
    spread = _spread(policy if family in ON_POLICY else policy.actor) if reference.with_spread else None
    return NumpyHeads(_inputs(policy.observation_space, reference.layout), body, scores, spread, critics)


def _spread(actor: Any) -> net.Layer:
    if getattr(actor, "use_sde", False):
        variance = _array(actor.action_dist.get_std(actor.log_std)) ** 2
        floor = np.full(variance.shape[1], actor.action_dist.epsilon, np.float32)
        return net.StateDependentSpread(Dense(variance, floor))
    if isinstance(actor.log_std, nn.Parameter):
        return net.FixedSpread(np.exp(_array(actor.log_std)))
    *_, log_std = _layers(actor.latent_pi, actor.log_std)
    return net.LearnedSpread(replace(log_std, activation=partial(net.clip, LOG_STD_MIN, LOG_STD_MAX)))


def _inputs(space: spaces.Space, layout: Layout) -> net.Inputs | None:
    """None where the rows go in as they are."""
    leaves = {leaf.path: leaf for leaf in layout.leaves}
    parts = {(key,): part for key, part in space.spaces.items()} if isinstance(space, spaces.Dict) else {(): space}
    columns: list[int] = []
    matches: list[float] = []
    for path, part in parts.items():
        if is_image_space(part):
            raise _CustomError
        span = range(layout.n_columns)[leaves[path].columns]
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec)
            columns += np.repeat(span[: len(counts)], counts).tolist()
            matches += [value for count in counts for value in range(count)]
        else:
            columns += span
            matches += [np.nan] * len(span)
    if columns == list(range(layout.n_columns)) and np.isnan(matches).all():
        return None
    return net.Inputs(np.array(columns), np.array(matches, np.float32), layout.leaves[0].factors)


def _layers(*networks: nn.Module) -> list[Dense]:
    layers: list[Dense] = []
    scale, shift = np.ones(1, np.float32), np.zeros(1, np.float32)
    for module in _flattened(networks):
        if type(module).__name__ == "BatchRenorm1d":  # frozen, it is folded into the next linear layer
            scale = _array(module.scale / (module.ra_var + module.eps).sqrt())
            shift = _array(module.bias) - _array(module.ra_mean) * scale
        elif type(module) is nn.Linear:
            weight = _array(module.weight).T
            bias = (shift[:, None] * weight).sum(axis=0) + (0 if module.bias is None else _array(module.bias))
            layers.append(Dense(np.ascontiguousarray(scale[:, None] * weight), bias))
            scale, shift = np.ones(1, np.float32), np.zeros(1, np.float32)
        elif layers and layers[-1].activation is None:
            layers[-1] = replace(layers[-1], activation=_activation(module))
        else:
            raise _CustomError
    return layers


def _flattened(modules: Any) -> Iterator[Any]:
    for module in modules:
        if type(module) is nn.Sequential:
            yield from _flattened(module)
        elif type(module) not in (nn.Identity, nn.Dropout):
            yield module


def _activation(module: Any) -> Any:
    match type(module):
        case nn.Tanh:
            return net.tanh
        case nn.ReLU:
            return net.relu
        case nn.Hardtanh:
            return partial(net.clip, module.min_val, module.max_val)
        case nn.LeakyReLU:
            return partial(net.leaky_relu, module.negative_slope)
        case nn.ELU:
            return partial(net.elu, module.alpha)
    raise _CustomError


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().numpy().astype(np.float32)


def _agree(heads: NumpyHeads, reference: TorchHeads, probes: np.ndarray) -> bool:
    (scores, std, _), (true_scores, true_std, _) = heads.actor(probes, None), reference.actor(probes, None)
    pairs: list[tuple[Any, Any]] = [] if std is None else [(std, true_std)]
    space = reference.policy.action_space
    if reference.family in ON_POLICY and not isinstance(space, spaces.Box):
        # Torch shifts each dimension's logits so that they are normalised, which leaves their differences as they are.
        counts = getattr(reference.policy.action_dist, "action_dims", [scores.shape[1]])
        if isinstance(counts, list):
            firsts = np.repeat(np.cumsum([0, *counts[:-1]]), counts)
            scores, true_scores = scores - scores[:, firsts], true_scores - true_scores[:, firsts]
    pairs.append((scores, true_scores))
    if heads.critics:
        taken = None if reference.family in ON_POLICY else np.tanh(true_scores)
        pairs.append((heads.critic(probes, None, taken)[0], reference.critic(probes, None, taken)[0]))
    return all(
        ours.shape == theirs.shape and np.abs(ours - theirs).max() <= _TOLERANCE * np.abs(theirs).max() + 1e-6
        for ours, theirs in pairs
    )
