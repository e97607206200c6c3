"""The heads of any SB3 policy, computed by the policy's own torch modules."""

from typing import Any

import numpy as np
import torch

from sverl_gym.features import Layout
from sverl_gym.policy.plain import chunk_size
from sverl_gym.policy.policy import MaybeArray

# sb3-contrib is optional, and its policies share no useful base classes, so they are known by name.
_FAMILIES = {
    "RecurrentActorCriticPolicy": "recurrent",
    "MaskableActorCriticPolicy": "maskable",
    "ActorCriticPolicy": "actor-critic",
    "DQNPolicy": "dqn",
    "QRDQNPolicy": "qrdqn",
    "SACPolicy": "sac",
    "CrossQPolicy": "sac",
    "TQCPolicy": "tqc",
    "TD3Policy": "td3",
    "ARSPolicy": "ars",
}
ON_POLICY = ("actor-critic", "maskable", "recurrent")
Q_LEARNING = ("dqn", "qrdqn")
SOFT = ("sac", "tqc")


def is_stock(thing: Any) -> bool:
    """Whether a class or function is SB3's or sb3-contrib's own."""
    return getattr(thing, "__module__", "").partition(".")[0] in ("stable_baselines3", "sb3_contrib")


def family_of(policy: Any) -> str | None:
    """Which of SB3's designs the policy follows, if any."""
    names = (cls.__name__ for cls in type(policy).__mro__ if is_stock(cls))
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


class TorchHeads:
    """Heads of a private policy in evaluation mode. Memory is the actor's LSTM state, then the critic's."""

    def __init__(self, policy: Any, layout: Layout, with_spread: bool) -> None:
        self.policy, self.layout, self.with_spread = policy, layout, with_spread
        self.family = family_of(policy)
        self.chunk_size = min(chunk_size(layout), 1024)
        lstms = (policy.lstm_actor, policy.lstm_critic) if self.family == "recurrent" else ()
        self.memory_size = sum(2 * lstm.num_layers * lstm.hidden_size for lstm in lstms if lstm is not None)

    def actor(self, rows: np.ndarray, memory: MaybeArray) -> tuple[np.ndarray, MaybeArray, MaybeArray]:
        with torch.no_grad():
            observations = self._tensors(rows)
            if self.family == "recurrent":
                distribution, memory = self._recur(observations, self._states(memory, len(rows)))
                scores, std = _parameters(distribution)
            else:
                scores, std = self._feed_forward(observations)
                memory = None
        return scores.cpu().numpy(), std.cpu().numpy() if self.with_spread and std is not None else None, memory

    def critic(self, rows: np.ndarray, memory: MaybeArray, scaled_actions: MaybeArray) -> tuple[np.ndarray]:
        policy = self.policy
        with torch.no_grad():
            observations = self._tensors(rows)
            if self.family == "recurrent":
                starts = torch.zeros(len(rows), device=policy.device)
                values = policy.predict_values(observations, self._states(memory, len(rows))[-1], starts)
            elif scaled_actions is None:
                values = policy.predict_values(observations)
            else:
                values = policy.critic(observations, torch.as_tensor(scaled_actions, device=policy.device))
                if isinstance(values, tuple):  # TD3's actor follows its first critic alone
                    values = values[0] if self.family == "td3" else torch.cat(values, dim=1)
        return (values.reshape(len(rows), -1).cpu().numpy(),)

    def _tensors(self, rows: np.ndarray) -> Any:
        return self.policy.obs_to_tensor(self.layout.decode_batch(rows.copy()))[0]

    def _feed_forward(self, observations: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        policy = self.policy
        if self.family in ON_POLICY:
            return _parameters(policy.get_distribution(observations))
        if self.family in SOFT:
            mean, log_std, extras = policy.actor.get_action_dist_params(observations)
            return _parameters(policy.actor.action_dist.proba_distribution(mean, log_std, **extras))
        if self.family == "dqn":
            return policy.q_net(observations), None
        if self.family == "qrdqn":
            return policy.quantile_net(observations).mean(dim=1), None
        if self.family == "td3":
            return policy.actor(observations), None
        return policy.action_net(policy.extract_features(observations, policy.features_extractor)), None

    def _states(self, memory: MaybeArray, count: int) -> list[tuple[torch.Tensor, ...]]:
        """Each LSTM's `(h, c)`, with one lane per row: SB3 would read fewer lanes as longer sequences."""
        lstm = self.policy.lstm_actor
        flat = torch.zeros(count, self.memory_size) if memory is None else torch.tensor(memory, dtype=torch.float32)
        states = flat.to(self.policy.device).reshape(count, -1, 2, lstm.num_layers, lstm.hidden_size)
        return [tuple(pair) for pair in states.permute(1, 2, 3, 0, 4).contiguous()]

    def _recur(self, observations: Any, states: list[tuple[torch.Tensor, ...]]) -> tuple[Any, np.ndarray]:
        policy, count = self.policy, states[0][0].shape[1]
        starts = torch.zeros(count, device=policy.device)
        distribution, states[0] = policy.get_distribution(observations, states[0], starts)
        if policy.lstm_critic is not None:
            features = policy.extract_features(observations)
            features = features if policy.share_features_extractor else features[1]
            states[1] = policy.lstm_critic(features[None], states[1])[1]
        stacked = torch.stack([torch.stack(pair) for pair in states])
        return distribution, stacked.permute(3, 0, 1, 2, 4).reshape(count, -1).cpu().numpy()


def _parameters(distribution: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Logits, or a Gaussian's mean and spread."""
    inner = getattr(distribution, "distributions", None) or distribution.distribution
    if isinstance(inner, torch.distributions.Normal):
        return inner.loc, inner.scale
    return torch.cat([part.logits for part in (inner if isinstance(inner, list) else [inner])], dim=1), None
