"""Choosing a conditional and its settings by evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from sverl_gym.conditionals.coding import MOST_MODELLED_COLUMNS, Kinds
from sverl_gym.conditionals.custom import Custom
from sverl_gym.conditionals.empirical import MOST_INDEX_BYTES, Empirical, distinct, index_bytes
from sverl_gym.conditionals.gaussians import n_products
from sverl_gym.conditionals.interface import Conditional, Source, Trainable, Visits, thin
from sverl_gym.conditionals.marginal import Marginal
from sverl_gym.conditionals.mixture import Mixture, Structure
from sverl_gym.conditionals.neighbours import Neighbours, Summary
from sverl_gym.conditionals.scoring import Judge, clearly_lower
from sverl_gym.conditionals.structure import MOST_REAL_COLUMNS, independent_blocks, one_block, size_blocks
from sverl_gym.conditionals.vae import Vae
from sverl_gym.errors import InputError, TooLargeError

_BANDWIDTHS = (1.0, 0.4, 0.15, 0.05)
_MOST_LEVELS = 64
_HELD_OUT_STATES = 8192
_TOLERABLY_UNMATCHED = 0.25
_STATES_FOR_A_VAE = 2000
_GAIN_THAT_PAYS = 0.95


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


class Contest:
    """Fits candidates on one replicate's worth of states, and scores them on other episodes."""

    def __init__(self, source: Source, visits: list[Visits], seed: int, device: str) -> None:
        self._source, self._visits, self._seed, self._device = source, visits, seed, device
        if len(visits) == 1:
            self._train, held_out = visits[0].split()
            self._held_out = thin(held_out.rows, _HELD_OUT_STATES)
        else:
            most = min(_HELD_OUT_STATES, 2**25 // visits[0].rows.shape[1]) // (len(visits) - 1) + 1
            self._train, self._held_out = visits[0], np.vstack([thin(part.rows, most) for part in visits[1:]])
        self.judge = Judge(source, self._held_out, seed)
        self.scores: dict[str, float] = {}

    def auto(self) -> tuple[Candidate, str]:
        """The best sampler for these states, and why. A costlier one must be clearly better to be chosen."""
        if self.countable and self.unmatched <= _TOLERABLY_UNMATCHED:
            return self.empirical(), "The states recur, so they can be counted."
        if self._source.columns.pixel.any():
            return self.neighbours(), "The observation holds images."
        best = self.mixture() if self._fits_mixture else None
        rivals = [self.neighbours(), *([self.empirical()] if self.countable else [])]
        for rival in rivals:
            if best is None or _pays(rival, best):
                best = rival
        assert best is not None
        # Where plain copying beats the mixture, the states have a shape that a network might learn better.
        if best.name == "neighbours" and self._suits_vae and _pays(vae := self.vae(), best):
            best = vae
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
        summary = Summary.fit(self._source.owner, self._source.columns.pixel, self._train.rows)
        cost = 20 + len(summary.loadings) / 500
        tries = [self._try("neighbours", partial(Neighbours.fit, summary, width), cost) for width in _BANDWIDTHS]
        return self._record(min(tries, key=lambda candidate: candidate.score))

    def mixture(self) -> Candidate:
        """Try plain and normal scores, then whether keeping the blocks apart lost a dependence among three or more."""
        if not self._fits_mixture:
            raise TooLargeError(
                f"The mixture takes {MOST_MODELLED_COLUMNS:,} columns, of which {MOST_REAL_COLUMNS} real ones may "
                f"depend on each other; this observation has {len(self._source.owner):,}. Use conditional='auto'."
            )
        warps = (False, True) if len(self._kinds.real) else (False,)
        structures = [self._sized(Structure(self._kinds, warped, self._blocks)) for warped in warps]
        structures.sort(key=lambda structure: sum(block.n_components for block in structure.blocks))
        best, structure = _first_unless_beaten((self._try_mixture(one), one) for one in structures)
        if len(self._blocks) > 1 and len(self._kinds.real) <= MOST_REAL_COLUMNS:
            joint = self._try_mixture(self._sized(replace(structure, blocks=one_block(self._kinds))))
            best = joint if _pays(joint, best) else best
        return self._record(best)

    def vae(self) -> Candidate:
        if len(self._source.owner) > MOST_MODELLED_COLUMNS:
            raise TooLargeError(
                f"The VAE takes {MOST_MODELLED_COLUMNS:,} columns, and this observation has "
                f"{len(self._source.owner):,}. Use conditional='auto'."
            )
        candidate = self._try("vae", partial(_fit_vae, self._kinds, self._source.owner, self._device), 4.0)
        return replace(candidate, seeded=True, fit_seconds=5.0)

    @cached_property
    def countable(self) -> bool:
        """Whether every column takes few values, also where the agent does not go, and the states fit in an index."""
        if self._source.columns.pixel.any() or len(self._source.owner) > MOST_MODELLED_COLUMNS:
            return False
        rows = np.vstack([self._train.rows, self._held_out])
        if not self._few_values(rows) or not self._few_values(np.vstack([rows, self._explored])):
            return False
        return max(index_bytes(distinct(self._train.rows)[0]), index_bytes(self._explored)) < MOST_INDEX_BYTES / 2

    @cached_property
    def unmatched(self) -> float:
        """The share of held-out states and coalitions with which no visited state agrees."""
        counted = Empirical.fit(self._explored, self._train, self._seed)
        return float(counted.unmatched(self.judge.rows, self.judge.observed).mean())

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
    def _kinds(self) -> Kinds:
        return Kinds.find(self._source.columns, self._pooled.rows)

    @cached_property
    def _blocks(self) -> list:
        return independent_blocks(self._kinds, self._pooled)

    @property
    def _fits_mixture(self) -> bool:
        if len(self._source.owner) > MOST_MODELLED_COLUMNS:
            return False
        return max(len(block.real) for block in self._blocks) <= MOST_REAL_COLUMNS

    @property
    def _suits_vae(self) -> bool:
        narrow = len(self._source.owner) <= MOST_MODELLED_COLUMNS
        return narrow and not self.countable and len(self._train) >= _STATES_FOR_A_VAE

    def _sized(self, structure: Structure) -> Structure:
        return size_blocks(structure, self._train.rows, self._held_out, self._seed)

    def _try_mixture(self, structure: Structure) -> Candidate:
        blocks = structure.blocks
        size = sum(block.n_components * (n_products(len(block.real)) + len(block.categorical)) for block in blocks)
        candidate = self._try("mixture", partial(Mixture.fit, structure), len(self._source.owner) / 8 + size / 2000)
        seeded = any(block.n_components > 1 for block in blocks)
        return replace(candidate, seeded=seeded, fit_seconds=len(self._train) * (size + 5000) * 2e-9)

    def _try(self, name: str, fit: Callable[[Visits, int], Conditional], cost: float) -> Candidate:
        return self._record(Candidate(name, fit, self.judge.errors(fit(self._train, self._seed)), cost))

    def _record(self, candidate: Candidate) -> Candidate:
        self.scores[candidate.name] = candidate.score
        return candidate


def _fit_marginal(visits: Visits, seed: int) -> Marginal:
    return Marginal(visits.rows)


def _fit_vae(kinds: Kinds, owner: np.ndarray, device: str, visits: Visits, seed: int) -> Vae:
    from sverl_gym.conditionals.learning import fit_vae

    return fit_vae(kinds, owner, device, visits, seed)


def _pays(rival: Candidate, holder: Candidate) -> bool:
    return rival.score < _GAIN_THAT_PAYS * holder.score and clearly_lower(rival.errors, holder.errors)


def _first_unless_beaten(entries: Iterable[tuple[Candidate, Structure]]) -> tuple[Candidate, Structure]:
    best, *others = entries
    for other in others:
        if clearly_lower(other[0].errors, best[0].errors):
            best = other
    return best
