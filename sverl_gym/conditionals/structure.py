"""Choosing a mixture's shape from the data: which columns are independent, and how many components each block needs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sverl_gym.conditionals.coding import Coding, Kinds
from sverl_gym.conditionals.gaussians import Components, n_products
from sverl_gym.conditionals.interface import Visits, thin
from sverl_gym.conditionals.mixture import Block, Structure
from sverl_gym.conditionals.scoring import clearly_lower

MOST_REAL_COLUMNS = 128
"""The widest block that the mixture takes."""

_FEWEST_FOLDS = 32
_MOST_FOLDS = 128
_DEGREE = 4
_FALSE_LINKS = 1e-3
_MOST_TESTED_NUMBERS = 2**23
_COMPONENTS = (4, 12, 32)
_SURPLUS = 4
_STATES_PER_COMPONENT = 10
# A draw's time grows with the coefficients of all components. Past the quick number, only enough are allowed.
_QUICK_COEFFICIENTS = 2000
_ENOUGH_COMPONENTS = 32
_MOST_COEFFICIENTS = 6000
_GAIN_WORTH_COMPONENTS = 0.003
_GAIN_WORTH_MERGING = 0.05


def one_block(kinds: Kinds) -> list[Block]:
    return [Block(np.arange(len(kinds.real)), np.arange(len(kinds.categorical)))]


def independent_blocks(kinds: Kinds, visits: Visits) -> list[Block]:
    """Groups of columns with no detectable dependence between any two columns of different groups.

    It tests the correlations between polynomials of the columns' ranks. Their standard errors come from the spread
    between folds of whole episodes, because the states of one episode are far from independent.
    """
    from scipy.sparse.csgraph import connected_components
    from scipy.special import stdtrit

    columns = np.concatenate([kinds.real, kinds.categorical])
    if len(columns) < 2 or len(visits) < 10 * _FEWEST_FOLDS:
        return one_block(kinds)
    kept = thin(np.arange(len(visits)), _MOST_TESTED_NUMBERS // (len(columns) * _DEGREE))
    terms = np.hstack([_rank_polynomials(visits.rows[kept, column]) for column in columns])
    folds = visits.folds(int(np.clip(visits.n_episodes, _FEWEST_FOLDS, _MOST_FOLDS)))
    parts = np.split(terms, np.flatnonzero(np.diff(folds[kept])) + 1)
    total, squares, weighted = np.zeros((3, terms.shape[1], terms.shape[1]))
    shares = np.array([len(part) for part in parts]) / len(terms)
    for part, share in zip(parts, shares, strict=True):
        moments = part.T @ part / len(terms)
        total, squares, weighted = total + moments, squares + moments**2, weighted + share * moments
    variance = (squares - 2 * total * weighted + total**2 * (shares**2).sum()) * len(parts) / (len(parts) - 1)
    threshold = stdtrit(len(parts) - 1, _FALSE_LINKS / total.size)
    # A rare event shows in few folds, so its test has no power. A strong correlation is a link whatever the test says.
    linked = (total**2 > threshold**2 * variance + 1e-12) | (np.abs(total) > 0.3)
    count, labels = connected_components(linked.reshape(len(columns), _DEGREE, -1, _DEGREE).any(axis=(1, 3)))
    real, categorical = np.split(labels, [len(kinds.real)])
    return [Block(np.flatnonzero(real == label), np.flatnonzero(categorical == label)) for label in range(count)]


def size_blocks(structure: Structure, train: np.ndarray, held_out: np.ndarray, seed: int) -> Structure:
    """The same structure, with as many components in each block as improve the likelihood of held-out states.

    Tests of pairs miss a dependence that takes three columns to show, so the blocks are merged if that is likelier.
    """
    coding = Coding.fit(structure.kinds, train, structure.normal_scores)
    coded, coded_held_out = coding.encode(train), coding.encode(held_out)
    rng = np.random.default_rng(seed)

    def size(blocks: list[Block]) -> tuple[list[Block], float]:
        sized = [_size(block, block.take(*coded), block.take(*coded_held_out), rng) for block in blocks]
        return [block for block, _ in sized], sum(density for _, density in sized)

    blocks, density = size(structure.blocks)
    if len(blocks) > 1 and len(structure.kinds.real) <= MOST_REAL_COLUMNS:
        merged, merged_density = size(one_block(structure.kinds))
        if merged_density > density + _GAIN_WORTH_MERGING:
            blocks = merged
    return replace(structure, blocks=blocks)


def _size(
    block: Block,
    train: tuple[np.ndarray, np.ndarray],
    held_out: tuple[np.ndarray, np.ndarray],
    rng: np.random.Generator,
) -> tuple[Block, float]:
    """The block with its number of components, and the best mean log density reached at the held-out states.

    It gets several times the number that suits one fit: averaging replicates removes variance, but no blur.
    """
    work = n_products(len(block.real)) + len(block.categorical)
    affordable = max(_QUICK_COEFFICIENTS // work, min(_MOST_COEFFICIENTS // work, _ENOUGH_COMPONENTS))
    most = min(affordable, len(train[0]) // _STATES_PER_COMPONENT)
    best, misses = Components.fit(*train, 1, rng).log_density(*held_out), 0
    for count in sorted({min(count, most) for count in _COMPONENTS} - {0, 1, 2}):
        densities = Components.fit(*train, count, rng).log_density(*held_out)
        if clearly_lower(_GAIN_WORTH_COMPONENTS - densities, -best):
            best, block = densities, replace(block, n_components=min(_SURPLUS * count, most))
        elif (misses := misses + 1) == 2:
            break
    return block, float(best.mean())


def _rank_polynomials(column: np.ndarray) -> np.ndarray:
    """Legendre polynomials `(N, _DEGREE)` of the column's ranks, with zero mean and unit variance."""
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    ranks = (2 * counts.cumsum() - counts) / len(column) - 1
    terms = np.polynomial.legendre.legvander(ranks, _DEGREE)[:, 1:]
    terms -= counts @ terms / len(column)
    return (terms / np.sqrt(counts @ terms**2 / len(column) + 1e-12)).astype(np.float32)[inverse]
