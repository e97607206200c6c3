"""Sampling from the masked variational autoencoder of Frye et al. (2021). `learning` trains it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sverl_gym.conditionals.coding import Coding, pick
from sverl_gym.conditionals.gaussians import relative_odds
from sverl_gym.conditionals.network import Network, masked_inputs
from sverl_gym.conditionals.storage import Stored

N_MODES = 8
_LOG_SPREADS = (-4.5, 1.0)
_CHUNK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Vae(Stored, tag="Vae"):
    """Draws a latent vector from the masked encoder `r(z | s_C)`, and then the hidden features from the decoder."""

    coding: Coding
    masked_encoder: Network
    decoder: Network
    n_latent: int

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(rows), self.n_latent + len(self.coding.real)), np.float32)
        uniforms = rng.random((len(rows), 1 + len(self.coding.categorical)))
        drawn = np.empty_like(rows)
        for start in range(0, len(rows), _CHUNK_ROWS):
            part = slice(start, start + _CHUNK_ROWS)
            drawn[part] = self._draw(rows[part], observed[part], noise[part], uniforms[part])
        return drawn

    def prior(self, inputs: Any) -> tuple[Any, Any, Any]:
        """`r(z | s_C)`, a mixture of diagonal Gaussians: logits `(m, M)`, and means and log spreads `(m, M, Z)`."""
        outputs = self.masked_encoder(inputs).reshape(len(inputs), N_MODES, -1)
        return outputs[..., 0], *gaussian(outputs[..., 1:])

    def decode(self, latent_and_inputs: Any) -> tuple[Any, Any, Any]:
        """`p(s | z, s_C)`: the scores' means and log spreads `(m, R)`, and the categories' logits `(m, C, L)`."""
        outputs, split = self.decoder(latent_and_inputs), 2 * len(self.coding.real)
        return *gaussian(outputs[:, :split]), outputs[:, split:].reshape(len(outputs), *self.coding.levels.shape)

    def _draw(self, rows: np.ndarray, observed: np.ndarray, noise: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        inputs = masked_inputs(self.coding, rows, observed)
        logits, means, log_spreads = self.prior(inputs)
        mode = np.arange(len(rows)), pick(relative_odds(logits.T), uniforms[:, 0])
        latent = means[mode] + np.exp(log_spreads[mode]) * noise[:, : self.n_latent]
        means, log_spreads, logits = self.decode(np.hstack([latent, inputs]))
        odds = relative_odds(np.moveaxis(np.where(np.isnan(self.coding.levels), -np.inf, logits), -1, 0))
        picks = pick(odds * ~np.isnan(self.coding.levels.T[:, None]), uniforms[:, 1:])
        return self.coding.fill(rows, observed, means + np.exp(log_spreads) * noise[:, self.n_latent :], picks)


def gaussian(outputs: Any) -> tuple[Any, Any]:
    """A network's outputs as means and log spreads, the latter squashed smoothly into a safe range."""
    half = outputs.shape[-1] // 2
    low, high = _LOG_SPREADS
    raw = outputs[..., half:] + 0.5
    return outputs[..., :half], (low + high) / 2 + (high - low) / 2 * raw / (1 + raw * raw) ** 0.5
