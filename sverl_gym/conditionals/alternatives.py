"""A second sampler for each replicate, which differs from it by about as much as it differs from the truth."""

from dataclasses import replace

import numpy as np

from sverl_gym.conditionals.interface import Conditional, Visits
from sverl_gym.conditionals.mixture import Block, Mixture
from sverl_gym.conditionals.neighbours import Neighbours
from sverl_gym.conditionals.structure import MOST_REAL_COLUMNS, most_components
from sverl_gym.conditionals.vae import Vae

_COARSER = 4
_FOLDS = 16
_FEWEST_STATES = 64
_BANDWIDTH = 0.4


def alternative(model: Conditional, visits: Visits, place: int) -> Conditional | None:
    """The second sampler for the replicate at this place, or None if the model is its own definition.

    A mixture errs by blurring and by lacking rare episodes. With a quarter of the components and of the episodes, both
    errors about double, so the change is about as large as the error was. A network is set against another model.
    """
    match model:
        case Mixture():
            blocks = [replace(block, n_components=_fewer(block.n_components)) for block in model.blocks]
            return Mixture.fit_blocks(model.coding, blocks, _some_episodes(visits, place), place)
        case Neighbours():
            return replace(model, states=_some_episodes(Visits(model.states, np.zeros(len(model.states))), place))
        case Vae() if len(model.coding.real) <= MOST_REAL_COLUMNS:
            whole = Block(np.arange(len(model.coding.real)), np.arange(len(model.coding.categorical)))
            whole = replace(whole, n_components=max(most_components(whole, len(visits)), 1))
            return Mixture.fit_blocks(model.coding, [whole], visits.rows, place)
        case Vae():
            width = visits.rows.shape[1]
            return Neighbours.fit(np.arange(width), np.zeros(width, bool), _BANDWIDTH, visits, place)
    return None


def _fewer(n_components: int) -> int:
    return 1 if n_components == 1 else max(n_components // _COARSER, 2)


def _some_episodes(visits: Visits, place: int) -> np.ndarray:
    """The states of a part of the episodes. Replicates that share logged states take different parts."""
    if len(visits) < _FEWEST_STATES:
        return visits.rows
    count = _COARSER if _COARSER <= visits.n_episodes < _FOLDS else _FOLDS
    return visits.rows[visits.folds(count) % _COARSER == place % _COARSER]
