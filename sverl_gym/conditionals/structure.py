"""Choosing a mixture's shape from the data: which columns are independent, and how many components each block needs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sverl_gym.conditionals.coding import Coding, Kinds
from sverl_gym.conditionals.gaussians import Components, n_products
from sverl_gym.conditionals.interface import Visits, thin
from sverl_gym.conditionals.mixture import Block, Structure

MOST_REAL_COLUMNS = 128
"""The widest block that the mixture takes."""

_FOLDS = 32
_DEGREE = 4
_FALSE_LINKS = 1e-3
_MOST_TESTED_NUMBERS = 2**22
_COMPONENTS = (4, 8, 16, 32)
_MOST_COEFFICIENTS = 6000
_STATES_PER_COMPONENT = 10
_WORTHWHILE_GAIN = 0.005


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
    if len(columns) < 2 or len(visits) < _FOLDS * _STATES_PER_COMPONENT:
        return one_block(kinds)
    kept = thin(np.arange(len(visits)), _MOST_TESTED_NUMBERS // (len(columns) * _DEGREE))
    terms = np.hstack([_rank_polynomials(visits.rows[kept, column]) for column in columns])
    parts = np.split(terms, np.flatnonzero(np.diff(visits.folds(_FOLDS)[kept])) + 1)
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
    """The same structure, with as many components in each block as improve the likelihood of held-out states."""
    coding = Coding.fit(structure.kinds, train, structure.normal_scores)
    coded, coded_held_out = coding.encode(train), coding.encode(held_out)
    rng = np.random.default_rng(seed)
    blocks = [_size(block, block.take(*coded), block.take(*coded_held_out), rng) for block in structure.blocks]
    return replace(structure, blocks=blocks)


def _size(
    block: Block,
    train: tuple[np.ndarray, np.ndarray],
    held_out: tuple[np.ndarray, np.ndarray],
    rng: np.random.Generator,
) -> Block:
    most = min(_MOST_COEFFICIENTS // n_products(len(block.real)), len(train[0]) // _STATES_PER_COMPONENT)
    best = Components.fit(*train, 1, rng).log_density(*held_out).mean()
    misses = 0
    for count in _COMPONENTS:
        if count > most or misses == 2:
            break
        density = Components.fit(*train, count, rng).log_density(*held_out).mean()
        if density > best + _WORTHWHILE_GAIN:
            best, block = density, replace(block, n_components=count)
        else:
            misses += 1
    return block


def _rank_polynomials(column: np.ndarray) -> np.ndarray:
    """Legendre polynomials `(N, _DEGREE)` of the column's ranks, with zero mean and unit variance."""
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    ranks = (2 * counts.cumsum() - counts) / len(column) - 1
    terms = np.polynomial.legendre.legvander(ranks, _DEGREE)[:, 1:]
    terms -= counts @ terms / len(column)
    return (terms / np.sqrt(counts @ terms**2 / len(column) + 1e-12)).astype(np.float32)[inverse]
