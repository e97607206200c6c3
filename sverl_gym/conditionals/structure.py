"""Choosing a mixture's shape from the data: which columns are independent, and how many components each block needs."""

from dataclasses import replace

import numpy as np
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.special import stdtrit

from sverl_gym.arrays import thin
from sverl_gym.conditionals.coding import Coding, Kinds
from sverl_gym.conditionals.gaussians import n_products
from sverl_gym.conditionals.interface import Visits
from sverl_gym.conditionals.mixture import Block, Structure
from sverl_gym.conditionals.scoring import clearly_lower
from sverl_gym.conditionals.stack import Whitened

MOST_REAL_COLUMNS = 128
"""The widest block that the mixture takes."""

_FEWEST_FOLDS = 32
_MOST_FOLDS = 128
_DEGREE = 4
_FALSE_LINKS = 1e-3
_MOST_TESTED_NUMBERS = 2**23
_COMPONENTS = ((4, 16), (16, 128))
"""How many components are tried, and how many are granted if those beat fewer."""
_STATES_PER_COMPONENT = 10
# A draw's time grows with the coefficients of all components. Past the quick number, only enough are allowed.
_QUICK_COEFFICIENTS = 4000
_ENOUGH_COMPONENTS = 32
_MOST_COEFFICIENTS = 6000
_GAIN_WORTH_COMPONENTS = 0.003
_LARGEST_GAIN = 10
_LOSS_WORTH_MERGING = 0.02


def one_block(kinds: Kinds) -> list[Block]:
    return [Block(np.arange(len(kinds.real)), np.arange(len(kinds.categorical)))]


def independent_blocks(kinds: Kinds, visits: Visits) -> list[Block]:
    """Groups of columns with no detectable dependence between any two columns of different groups.

    It tests the correlations between polynomials of the columns' ranks. Their standard errors come from the spread
    between folds of whole episodes, because the states of one episode are far from independent.
    """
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
    """The same structure, with as many components in each block as the likelihood of held-out states calls for."""
    coding, rng = structure.coding, np.random.default_rng(seed)
    coded, coded_held_out = coding.encode_smoothly(train, rng), coding.encode_smoothly(held_out, rng)
    blocks = [_size(block, block.take(*coded), block.take(*coded_held_out), rng) for block in structure.blocks]
    return replace(structure, blocks=blocks)


def merge_entangled(
    kinds: Kinds, blocks: list[Block], train: np.ndarray, held_out: np.ndarray, seed: int
) -> list[Block]:
    """Join the blocks that share a dependence which no pair of columns shows, as in a parity.

    One mixture is fitted to all the columns. If a block is independent of the rest, then shuffling it between
    held-out states leaves them just as likely, however well or badly that mixture fits.
    """
    (whole,) = one_block(kinds)
    count = min(most_components(whole, len(train)), _ENOUGH_COMPONENTS)
    if len(blocks) == 1 or count < 4 or len(held_out) < 10 * _FEWEST_FOLDS:
        return blocks
    coding, rng = Coding.fit(kinds, train), np.random.default_rng(seed)
    model = Whitened.fit(*whole.take(*coding.encode_smoothly(train, rng)), count, rng)
    scores, categories = whole.take(*coding.encode_smoothly(held_out, rng))
    densities = model.log_density(scores, categories)

    def entangled(block: Block) -> bool:
        order, shuffled = rng.permutation(len(scores))[:, None], (scores.copy(), categories.copy())
        shuffled[0][:, block.real] = scores[order, block.real]
        shuffled[1][:, block.categorical] = categories[order, block.categorical]
        losses = np.tanh(densities - model.log_density(*shuffled))  # Bounded, so that no outlier decides.
        means = np.array([part.mean() for part in np.array_split(losses, _FEWEST_FOLDS)])
        return bool(means.mean() > _LOSS_WORTH_MERGING + 4 * means.std() / np.sqrt(len(means)))

    joined = [block for block in blocks if entangled(block)]
    if len(joined) < 2:
        return blocks
    merged = Block(np.concatenate([b.real for b in joined]), np.concatenate([b.categorical for b in joined]))
    return [merged, *(block for block in blocks if block not in joined)]


def most_components(block: Block, n_states: int) -> int:
    """How many components a draw can afford, and that many states can fit."""
    work = n_products(len(block.real)) + len(block.categorical)
    affordable = max(_QUICK_COEFFICIENTS // work, min(_MOST_COEFFICIENTS // work, _ENOUGH_COMPONENTS))
    return min(affordable, _COMPONENTS[-1][1], n_states // _STATES_PER_COMPONENT)


def _size(
    block: Block,
    train: tuple[np.ndarray, np.ndarray],
    held_out: tuple[np.ndarray, np.ndarray],
    rng: np.random.Generator,
) -> Block:
    """One Gaussian, several, or as many as can be afforded.

    The block gets many more than suit a single fit, because averaging the replicates removes variance but no blur.
    """
    most = most_components(block, len(train[0]))
    best = Whitened.fit(*train, 1, rng).log_density(*held_out)
    for tried, granted in _COMPONENTS:
        if most < 3 or block.n_components == most:
            break
        densities = Whitened.fit(*train, min(tried, most), rng).log_density(*held_out)
        # Bounded, as a few states beyond a thin component would outweigh all that it fits.
        gains = np.clip(densities - best, -_LARGEST_GAIN, _LARGEST_GAIN)
        if clearly_lower(_GAIN_WORTH_COMPONENTS - gains, np.zeros_like(gains)):
            best, block = densities, replace(block, n_components=min(granted, most))
    return block


def _rank_polynomials(column: np.ndarray) -> np.ndarray:
    """Legendre polynomials `(N, _DEGREE)` of the column's ranks, with zero mean and unit variance."""
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    ranks = (2 * counts.cumsum() - counts) / len(column) - 1
    terms = np.polynomial.legendre.legvander(ranks, _DEGREE)[:, 1:]
    terms -= counts @ terms / len(column)
    return (terms / np.sqrt(counts @ terms**2 / len(column) + 1e-12)).astype(np.float32)[inverse]
