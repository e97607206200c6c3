"""Training the two networks of Frye et al. (2021) with torch. All randomness comes from a private NumPy generator."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sverl_gym.conditionals.coding import Coding, Kinds
from sverl_gym.conditionals.interface import Visits, random_masks
from sverl_gym.conditionals.network import Network, masked_inputs
from sverl_gym.conditionals.surrogate import Surrogate
from sverl_gym.conditionals.vae import N_MODES, Vae, gaussian
from sverl_gym.errors import InputError
from sverl_gym.workers import one_thread

_WIDTH = 64
_MOST_LATENT = 16
_BETA = 0.05
_WARM_UP = 300
_BATCH = 256
_UPDATES_PER_ROUND = 100
_MOST_ROUNDS = 25
_MOST_SETBACKS = 4
_HELD_OUT_ROWS = 4096
_LEARNING_RATE = 8e-3

type Examples = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
"""From states, given by their places among the visits, and masks to the arrays that a loss needs."""


def fit_vae(kinds: Kinds, normal_scores: bool, owner: np.ndarray, device: str, visits: Visits, seed: int) -> Vae:
    """Maximise `E_q[log p(s | z)] - KL(q(z | s) || r(z | s_C)) - beta * KL(q(z | s) || N(0, I))`."""
    rng = np.random.default_rng(seed)
    coding = Coding.fit(kinds, visits.rows, normal_scores)
    n_real, n_levels = len(coding.real), coding.levels.size
    n_latent = int(np.clip(n_real + len(coding.categorical), 1, _MOST_LATENT))
    n_inputs = 2 * n_real + n_levels

    def examples(picks: np.ndarray, observed: np.ndarray) -> list[np.ndarray]:
        rows = visits.rows[picks]
        hidden = *coding.encode(rows, ~observed), ~observed[:, coding.real]
        return [masked_inputs(coding, rows, observed), *hidden, rng.standard_normal((len(rows), n_latent))]

    def loss(networks: list[Network], batch: list[Tensor], updates: float) -> Tensor:
        inputs, scores, categories, hidden, noise = batch
        model = Vae(coding, networks[1], networks[2], n_latent)
        mean, log_spread = gaussian(networks[0](torch.cat([scores, categories.flatten(1), inputs], 1)))
        latent = mean + log_spread.exp() * noise
        log_q = (-0.5 * noise.square() - log_spread).sum(1)
        logits, *modes = model.prior(inputs)
        log_r = (logits.log_softmax(1) + _log_normal(latent[:, None], *modes).sum(2)).logsumexp(1)
        *real, logits = model.decode(torch.cat([latent, inputs], 1))
        log_p = (_log_normal(scores, *real) * hidden).sum(1) + (logits.log_softmax(2) * categories).sum((1, 2))
        # Easing the divergence in keeps the decoder from ignoring the latent vector, which would leave it one mode.
        warmth = min(0.05 + updates / _WARM_UP, 1)
        return (warmth * (log_q - log_r) - log_p + _BETA * (log_q + 0.5 * latent.square().sum(1))).mean()

    sizes = [
        (n_real + n_levels + n_inputs, 2 * n_latent),
        (n_inputs, N_MODES * (1 + 2 * n_latent)),
        (n_latent + n_inputs, 2 * n_real + n_levels),
    ]
    networks = [Network.random(inputs, _WIDTH, outputs, rng) for inputs, outputs in sizes]
    _, masked_encoder, decoder = _train(networks, loss, examples, visits, owner, rng, device)
    return Vae(coding, masked_encoder, decoder, n_latent)


def fit_surrogate(
    kinds: Kinds,
    owner: np.ndarray,
    function: Callable[[np.ndarray], np.ndarray],
    probabilities: bool,
    device: str,
    visits: Visits,
    seed: int,
) -> Surrogate:
    """Predict `function` from masked states. Squared error and cross-entropy are both least at its conditional mean."""
    rng = np.random.default_rng(seed)
    coding = Coding.fit(kinds, visits.rows)
    targets = np.ma.masked_invalid(np.asarray(function(visits.rows), float))
    mean, spread = targets.mean(axis=0).filled(0), targets.std(axis=0).filled(0)
    # Several independent choices give probabilities that no one softmax can, so they are regressed like any number.
    probabilities = probabilities and np.allclose(targets.filled(0).sum(axis=1), 1, atol=1e-3)
    known = ~np.ma.getmaskarray(targets)
    scaled = (targets if probabilities else (targets - mean) / np.where(spread > 0, spread, 1)).filled(0)

    def examples(picks: np.ndarray, observed: np.ndarray) -> list[np.ndarray]:
        return [masked_inputs(coding, visits.rows[picks], observed), scaled[picks], known[picks]]

    def loss(networks: list[Network], batch: list[Tensor], updates: float) -> Tensor:
        inputs, wanted, counted = batch
        outputs = networks[0](inputs)
        return (-wanted * outputs.log_softmax(1) if probabilities else counted * (outputs - wanted).square()).mean()

    network = Network.random(2 * len(coding.real) + coding.levels.size, 2 * _WIDTH, len(mean), rng)
    (network,) = _train([network], loss, examples, visits, owner, rng, device)
    return Surrogate(coding, network, mean, spread, bool(probabilities))


def check_device(device: str) -> None:
    """Refuse a device that torch cannot use on this machine."""
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"torch cannot use device={device!r} here ({error}). Use device='cpu'.") from error


def _log_normal(x: Tensor, mean: Tensor, log_spread: Tensor) -> Tensor:
    return -0.5 * ((x - mean) * (-log_spread).exp()).square() - log_spread


def _train(
    networks: list[Network],
    loss: Callable[[list[Network], list[Tensor], float], Tensor],
    examples: Examples,
    visits: Visits,
    owner: np.ndarray,
    rng: np.random.Generator,
    device: str,
) -> list[Network]:
    """The networks at their best on held-out episodes. Each round that does no better halves the learning rate."""
    check_device(device)

    def draw(part: Visits, count: int) -> list[Tensor]:
        arrays = examples(rng.choice(part.rows, count), random_masks(owner, count, rng))
        return [torch.as_tensor(np.asarray(array, np.float32), device=device) for array in arrays]

    def held_out_loss() -> float:
        with torch.no_grad():
            return loss(live, held_out, np.inf).item()

    with one_thread(), torch.inference_mode(False), torch.enable_grad():
        train, held = Visits(np.arange(len(visits)), visits.episodes).split()
        held_out = draw(held, _HELD_OUT_ROWS)
        live = [Network([torch.tensor(p, device=device, requires_grad=True) for p in n.parameters]) for n in networks]
        parameters = [parameter for network in live for parameter in network.parameters]
        optimiser = torch.optim.Adam(parameters, fused=True)
        best, setbacks = held_out_loss(), 0
        for done in range(_MOST_ROUNDS):
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - done / _MOST_ROUNDS) / 2**setbacks
            batches = zip(*(part.split(_BATCH) for part in draw(train, _BATCH * _UPDATES_PER_ROUND)), strict=True)
            for updates, batch in enumerate(batches, start=done * _UPDATES_PER_ROUND):
                optimiser.zero_grad()
                loss(live, list(batch), updates).backward()
                torch.nn.utils.clip_grad_norm_(parameters, 5.0, foreach=True)
                optimiser.step()
            if (current := held_out_loss()) < best:
                best = current
                networks = [
                    replace(n, parameters=[p.detach().cpu().numpy().copy() for p in n.parameters]) for n in live
                ]
            elif updates >= _WARM_UP and (setbacks := setbacks + 1) == _MOST_SETBACKS:
                break
    return networks
