"""Fitting a `Regression`: by gradient descent in torch, or in closed form on random features."""

import time
from dataclasses import replace

import numpy as np
lazy import torch

from sverl_gym.arrays import thin
from sverl_gym.conditionals.network import Network
from sverl_gym.conditionals.scoring import clearly_lower
from sverl_gym.results.regression import Regression
from sverl_gym.run import current_run
from sverl_gym.workers import one_thread
lazy from sverl_gym.conditionals.learning import check_device

BATCH = 512
_LEARNING_RATE, _WARM_UP, _CHECKS = 6e-3, 0.03, 8
_EPOCHS_REMEMBERED, _MOST_DECAY = 4, 0.5
_MOST_HELD_OUT = 4096
_LATE = 0.02


def untrained(
    inputs: np.ndarray, targets: np.ndarray, spread: np.ndarray, width: int, depth: int, seed: int
) -> Regression:
    """A random network, scaled for these data. Errors count in units of each output's `spread`."""
    rng, scale = np.random.default_rng(seed), inputs.std(axis=0, dtype=float)
    network = Network.random(inputs.shape[1], width, targets.shape[1], rng, depth)
    network.parameters[2][:] = 0.7 * rng.standard_normal(width)  # which spreads the kinks over the data
    scale[np.ptp(inputs, axis=0) == 0] = np.inf
    means = (array.mean(axis=0, dtype=float) for array in (inputs, targets))
    return Regression(next(means), scale, tuple(network.parameters), next(means), spread)


@one_thread()
def solve_last_layer(model: Regression, inputs: np.ndarray, targets: np.ndarray, ridge: float) -> Regression:
    """Least squares on the hidden layer as it is. With more units than rows and a tiny `ridge`, it fits them all."""
    standard = model.standardised(inputs)
    terms = np.hstack([standard, model.network.hidden(standard), np.ones((len(inputs), 1))], dtype=float)
    gram = terms.T @ terms
    gram[np.diag_indices_from(gram)] += ridge * len(terms)
    weights = np.linalg.solve(gram, terms.T @ _scaled(model, targets)).astype(np.float32)
    direct, last, bias = np.split(weights, [inputs.shape[1], len(weights) - 1])
    return replace(model, layers=(direct, *model.layers[1:-2], last, bias[0]))


def train(
    model: Regression,
    inputs: np.ndarray,
    targets: np.ndarray,
    updates: int,
    seed: int,
    device: str,
    *,
    noisy: bool = False,
    seconds: float = np.inf,
) -> tuple[Regression, bool]:
    """Go on from `model` with AdamW. An earlier checkpoint is kept if it is clearly better on held-out rows.

    With `noisy` targets the weights decay within a few epochs, so that the noise is not learned. If the updates would
    take more than `seconds`, the schedule is shortened, and the second result is true.
    """
    check_device(device)
    rng, run, checkpoints, hurried = np.random.default_rng(seed), current_run(), list[tuple](), False
    decay = min(BATCH / (_LEARNING_RATE * _EPOCHS_REMEMBERED * len(inputs)), _MOST_DECAY) * noisy
    held, deadline = np.arange(len(inputs)) % max(len(inputs) // _MOST_HELD_OUT, 10) == 9, time.perf_counter() + seconds
    epochs = range(updates * BATCH // (~held).sum() + 1)
    order = np.concatenate([rng.permutation(np.flatnonzero(~held)) for _ in epochs])[: updates * BATCH]
    with one_thread(), torch.inference_mode(False), torch.enable_grad():
        arrays = model.standardised(inputs), _scaled(model, targets)
        x, y = (torch.tensor(array, dtype=torch.float32, device=device) for array in arrays)
        live = Network([torch.tensor(layer, device=device, requires_grad=True) for layer in model.layers])
        optimiser = torch.optim.AdamW(live.parameters, betas=(0.9, 0.99), weight_decay=decay, fused=True)
        checked, began = torch.tensor(held if held.any() else ~held, device=device), time.perf_counter()
        for update, batch in enumerate(torch.tensor(order, device=device).split(BATCH), start=1):
            run.check()
            late = (time.perf_counter() - began) / max(deadline - began, 1e-9)
            hurried |= late > update / updates + _LATE
            done = min(max(update / updates, late * hurried), 1)
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(done / _WARM_UP, 1 - done)
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(live(x[batch]), y[batch]).backward()
            optimiser.step()
            if done == 1 or done * _CHECKS >= len(checkpoints) + 1:
                with torch.no_grad():
                    losses = (live(x[checked]) - y[checked]).square().mean(dim=1).numpy(force=True)
                layers = tuple(one.numpy(force=True) for one in live.parameters)
                checkpoints.append((losses, replace(model, layers=layers)))
            if done == 1:
                break
    (last_losses, last), (losses, best) = checkpoints[-1], min(checkpoints, key=lambda one: one[0].mean())
    if not clearly_lower(losses, last_losses):
        return last, hurried
    # A checkpoint from amid large steps has its level a little off.
    some = thin(np.arange(len(inputs)), 4 * _MOST_HELD_OUT)
    return replace(
        best, mean=best.mean + (targets[some] - best(inputs[some])).mean(axis=0) * (best.spread > 0)
    ), hurried


def _scaled(model: Regression, targets: np.ndarray) -> np.ndarray:
    return (targets - model.mean) / np.where(model.spread > 0, model.spread, np.inf)
