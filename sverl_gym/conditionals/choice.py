"""Choosing a conditional and its settings by evidence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals.coding import MOST_MODELLED_COLUMNS, Coding, Kinds
from sverl_gym.conditionals.empirical import MOST_INDEX_BYTES, Empirical, Marginal, distinct, index_bytes
from sverl_gym.conditionals.gaussians import n_products
from sverl_gym.conditionals.interface import Conditional, Custom, Source, Trainable, Visits
from sverl_gym.conditionals.mixture import STATES_FOR_EM, Block, Mixture, Structure
from sverl_gym.conditionals.neighbours import Neighbours
from sverl_gym.conditionals.scoring import HeldOutScorer, clearly_lower, random_queries
from sverl_gym.conditionals.structure import MOST_REAL_COLUMNS, independent_blocks, merge_entangled, size_blocks
from sverl_gym.conditionals.vae import Vae
from sverl_gym.errors import InputError, TooLargeError
lazy from sverl_gym.conditionals.learning import fit_vae

_BANDWIDTHS = (1.0, 0.6, 0.35, 0.2, 0.1, 0.05)
_MOST_LEVELS = 64
_HELD_OUT_STATES = 8192
_COUNTED_QUERIES = 4096
_TOLERABLY_UNMATCHED = 0.1
_STATES_FOR_A_VAE = 2000
_GAIN_THAT_PAYS = 0.98
_NARROW = 32


@dataclass(frozen=True)
class Candidate:
    """A kind of conditional with its settings chosen, and how it did on held-out states."""

    name: str
    fit: Callable[[Visits, int], Conditional]
    errors: np.ndarray
    cost: float
    """Rough microseconds per draw."""
    seeded: bool = False
    """Whether the same states give another fit under another seed."""
    fit_seconds: float = 0.0

    @property
    def score(self) -> float:
        return float(self.errors.mean())


class ConditionalSelector:
    """Fits candidates on one replicate's worth of states, and scores them on other episodes."""

    def __init__(self, source: Source, visits: list[Visits], seed: int, device: str) -> None:
        self._source, self._visits, self._seed, self._device = source, visits, seed, device
        if len(visits) == 1:
            self._train, held_out = visits[0].split()
            self._held_out = thin(held_out.rows, _HELD_OUT_STATES)
        else:
            most = min(_HELD_OUT_STATES, 2**25 // visits[0].rows.shape[1]) // (len(visits) - 1) + 1
            self._train, self._held_out = visits[0], np.vstack([thin(part.rows, most) for part in visits[1:]])
        self.scores: dict[str, float] = {}

    @cached_property
    def scorer(self) -> HeldOutScorer:
        return HeldOutScorer(self._source, self._held_out, sum(map(len, self._visits)), self._seed)

    def auto(self) -> tuple[Candidate, str]:
        """The best sampler for these states, and why. A costlier one must be clearly better to be chosen."""
        if self.countable and self.unmatched <= _TOLERABLY_UNMATCHED:
            return self.empirical(), "The states recur, so they can be counted."
        if self._source.columns.pixel.any():
            return self.neighbours(), "The observation holds images."
        if self._fits_mixture and self._widest <= _NARROW and not self.countable:
            return self.mixture(), "The states are continuous, and few of their columns depend on each other."
        best = self.mixture() if self._fits_mixture else self.neighbours()
        if best.name == "mixture":
            best = _better(self.neighbours(), best)
        if self.countable:
            best = _better(best, self.empirical())
        elif best.name == "neighbours" and self._narrow_enough and len(self._train) >= _STATES_FOR_A_VAE:
            # Plain copying beat the mixture, so the states have a shape that a network might learn better.
            best = _better(self.vae(), best)
        return best, f"No other sampler tried ({', '.join(self.scores)}) had a clearly lower held-out error."

    def empirical(self) -> Candidate:
        if not self.countable:
            raise InputError(
                "conditional='empirical' counts states that recur exactly, but these observations are continuous or "
                "take too many values. Use conditional='auto' or 'mixture'."
            )
        states = distinct(self._train.rows)[0]
        return self._try("empirical", partial(Empirical.fit, self._explored), 0.5 + states.size / 2e4)

    def marginal(self) -> Candidate:
        return self._try("marginal", _fit_marginal, 0.1 + len(self._source.owner) / 1000)

    def custom(self, model: Trainable) -> Candidate:
        return replace(self._try(type(model).__name__, partial(Custom.fit, model), 5.0), seeded=True)

    def neighbours(self) -> Candidate:
        fit = partial(Neighbours.fit, self._source.owner, self._source.columns.pixel)
        model = fit(1.0, self._train, self._seed)
        outputs = np.asarray(self._source.outputs(model.states), float)

        def error(bandwidth: float) -> float:
            return self.scorer.errors_of_means(partial(replace(model, bandwidth=bandwidth).means, outputs)).mean()

        return self._try("neighbours", partial(fit, min(_BANDWIDTHS, key=error)), 8 + len(self._source.owner) / 250)

    def mixture(self) -> Candidate:
        """On plain scores, unless normal scores need only one Gaussian or have a clearly lower held-out error."""
        if not self._fits_mixture:
            raise TooLargeError(
                f"The mixture takes at most {MOST_REAL_COLUMNS} real columns that depend on each other, and these "
                f"states have {self._widest:,}. Use conditional='auto'."
            )
        plain = self._sized(normal_scores=False)
        if plain.is_gaussian or not len(self._kinds.real):
            return self._try_mixture(plain)
        warped = self._sized(normal_scores=True)
        if warped.is_gaussian:
            return self._try_mixture(warped)
        return self._record(_better(self._try_mixture(warped), self._try_mixture(plain)))

    def vae(self) -> Candidate:
        normal_scores = self._fits_mixture and self._sized(normal_scores=True).is_gaussian
        fit = partial(_fit_vae, self._kinds, normal_scores, self._source.owner, self._device)
        return replace(self._try("vae", fit, 4.0), seeded=True, fit_seconds=5.0)

    @cached_property
    def countable(self) -> bool:
        """Whether every column takes few values, also where the agent does not go, and the states fit in an index."""
        if self._source.columns.pixel.any() or not self._narrow_enough:
            return False
        rows = np.vstack([self._train.rows, self._held_out])
        if not self._few_values(rows) or not self._few_values(np.vstack([rows, self._explored])):
            return False
        return max(index_bytes(distinct(self._train.rows)[0]), index_bytes(self._explored)) < MOST_INDEX_BYTES / 2

    @property
    def modelled(self) -> bool:
        """Whether the states are vectors that cannot be counted, for which the mixture is the first candidate."""
        return self._narrow_enough and not self._source.columns.pixel.any() and not self.countable

    @cached_property
    def unmatched(self) -> float:
        """The share of held-out states and coalitions with which no visited state agrees."""
        counted = Empirical.fit(self._explored, self._train, self._seed)
        queries = random_queries(self._held_out, self._source.owner, _COUNTED_QUERIES, self._seed)
        return float(counted.unmatched(*queries).mean())

    def _few_values(self, rows: np.ndarray) -> bool:
        whole = self._source.columns.discrete | (rows == np.rint(rows)).all(axis=0)
        return all(len(np.unique(column)) <= min(_MOST_LEVELS, len(rows) / 2) for column in rows.T[~whole])

    @cached_property
    def _explored(self) -> np.ndarray:
        return self._source.explored() if self._source.explored else self._train.rows[:0]

    @cached_property
    def _pooled(self) -> Visits:
        return Visits.pool(self._visits)

    @cached_property
    def _samples(self) -> tuple[np.ndarray, np.ndarray]:
        """States to shape a mixture on and to test it on, from all episodes: the replicates' average sees them all."""
        train, held_out = self._pooled.split()
        return thin(train.rows, min(len(self._train), STATES_FOR_EM)), thin(held_out.rows, _HELD_OUT_STATES)

    @cached_property
    def _kinds(self) -> Kinds:
        kinds = Kinds.find(self._source.columns, self._pooled.rows)
        fractional = kinds.categorical[~kinds.whole[kinds.categorical]]
        # A deterministic agent repeats a few values even of a continuous column. Exploring shows that there are more.
        return kinds.with_real([c for c in fractional if len(np.unique(self._explored[:, c])) > _MOST_LEVELS])

    @cached_property
    def _blocks(self) -> list[Block]:
        blocks = independent_blocks(self._kinds, self._pooled)
        return merge_entangled(self._kinds, blocks, *self._samples, self._seed)

    @property
    def _narrow_enough(self) -> bool:
        return len(self._source.owner) <= MOST_MODELLED_COLUMNS

    @property
    def _fits_mixture(self) -> bool:
        return self._narrow_enough and max(len(block.real) for block in self._blocks) <= MOST_REAL_COLUMNS

    @property
    def _widest(self) -> int:
        return max(len(block.real) + len(block.categorical) for block in self._blocks)

    def _sized(self, normal_scores: bool) -> Structure:
        structure = Structure(Coding.fit(self._kinds, self._pooled.rows, normal_scores), self._blocks)
        return size_blocks(structure, *self._samples, self._seed)

    def _try_mixture(self, structure: Structure) -> Candidate:
        blocks = structure.blocks
        size = sum(block.n_components * (n_products(len(block.real)) + len(block.categorical)) for block in blocks)
        cost = 0.6 + (len(self._kinds.real) + len(self._kinds.categorical)) / 20 + size / 2500
        candidate = self._try("mixture", partial(Mixture.fit, structure), cost)
        return replace(candidate, seeded=not structure.is_gaussian, fit_seconds=len(self._samples[0]) * size * 6e-9)

    def _try(self, name: str, fit: Callable[[Visits, int], Conditional], cost: float) -> Candidate:
        return self._record(Candidate(name, fit, self.scorer.errors(fit(self._train, self._seed)), cost))

    def _record(self, candidate: Candidate) -> Candidate:
        self.scores[candidate.name] = candidate.score
        return candidate


def _fit_marginal(visits: Visits, seed: int) -> Marginal:
    return Marginal(visits.rows)


def _fit_vae(*arguments: Any) -> Vae:
    return fit_vae(*arguments)


def _better(rival: Candidate, holder: Candidate) -> Candidate:
    """The holder, unless the rival is clearly better. A close call must not flip with the seed."""
    return rival if clearly_lower(rival.errors, _GAIN_THAT_PAYS * holder.errors) else holder
