"""An env as bytes, from which any number of independent copies can be made.

`copy.deepcopy` will not do. It rebuilds MuJoCo and Box2D envs from their constructor arguments, which silently
loses their state; it leaves closures reading the original; and it gives every copy the same random numbers.
"""

import copy
import copyreg
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.utils import EzPickle

from sverl_gym.errors import RestoreError
from sverl_gym.features.tracing import layers
from sverl_gym.pickling import Pickler, identity
from sverl_gym.simulator.displays import holds_picture, is_display, is_surface, reduce_surface
from sverl_gym.simulator.generators import GENERATORS, seeded
from sverl_gym.simulator.stack import env_name, is_left_out, is_stock, kept_layers, package

_SETTINGS = (int, float, str, np.generic, np.ndarray, gym.Space, EnvSpec, *GENERATORS)
_PLAIN_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
_UNUSED = np.random.default_rng(0)
"""Stands in for a generator that has not been made yet, and would seed itself from the system on first use."""
_LARGE_ARRAY_BYTES = 1 << 18
_CANNOT_PICKLE = (TypeError, ValueError, RuntimeError, pickle.PicklingError)

type Factory = Callable[[], gym.Env]


@dataclass(frozen=True)
class Frozen:
    """A stack of wrappers and their env, without the wrappers that `is_left_out` names."""

    data: bytes
    parts: tuple[tuple[str, Any], ...]
    """What the bytes refer to: each part is to be shared, or made anew by one of the `_COPIERS`."""
    arrays: tuple[bytes, ...]
    """The contents of large arrays."""
    whole: bool
    """False if the inner env is built anew on thawing, and so must be reset."""
    layers: tuple[str, ...]
    share_arrays: bool = False
    """Whether copies read large arrays in place. Writing to one then raises, so it cannot go unnoticed."""

    def thaw(self, seed: int | None = None) -> gym.Env:
        """A new copy. With a seed, each generator in it starts afresh; without, each carries on where it was."""
        made: dict[int, Any] = {}

        def part(index: int) -> Any:
            how, value = self.parts[index]
            if how == "share":
                return value
            if index not in made:
                made[index] = _COPIERS[how](value, seed, index)
            return made[index]

        buffers = self.arrays if self.share_arrays else map(bytearray, self.arrays)
        reader = _Reader(io.BytesIO(self.data), buffers=buffers)
        reader.persistent_load = part  # type: ignore[method-assign]
        return reader.load()

    def sharing(self, other: Frozen) -> Frozen:
        """The same env, holding `other`'s large arrays where they are equal to its own."""
        arrays = tuple(next((old for old in other.arrays if old == new), new) for new in self.arrays)
        return replace(self, arrays=arrays, share_arrays=other.share_arrays)


def freeze(env: gym.Env, *, ours: bool = False) -> Frozen | None:
    """The env as it stands, or None if part of its state cannot be copied. `ours` says that it is a thawed copy."""
    try:
        return _Writer(env, ours=ours).write()
    except _CANNOT_PICKLE:
        return None


def freeze_for_reset(
    env: gym.Env, *, factory: Factory | None = None, swap: tuple[gym.Env, gym.Env] | None = None
) -> Frozen:
    """The env, good for starting episodes even where its present state cannot be copied.

    `swap` puts its second env in the place of its first.
    """
    try:
        return _Writer(env, swap=swap).write()
    except _CANNOT_PICKLE as error:
        if frozen := freeze_as_new(env, factory, swap):
            return frozen
        raise RestoreError(
            f"{env_name(env)} cannot be copied ({error}), so it cannot be restored for rollouts. Pass a function that "
            "makes the env in place of the env itself. Without rollouts, states= still gives policy and value "
            "explanations."
        ) from error


def freeze_as_new(env: gym.Env, factory: Factory | None, swap: tuple[gym.Env, gym.Env] | None = None) -> Frozen | None:
    """The wrappers around a newly built inner env, which keeps the old one's settings. None if it cannot be built."""
    try:
        maker = _maker((swap[1] if swap else env).unwrapped, factory)
        return _Writer(env, maker=maker, swap=swap).write() if maker else None
    except _CANNOT_PICKLE:
        return None


def _own_space(space: Any, seed: int | None, index: int) -> gym.Space:
    """A space with a generator of its own, which shares its bounds with the others."""
    own: Any = object.__new__(type(space))
    vars(own).update(vars(space), _np_random=seeded(space.np_random, seed, index))
    return own


_COPIERS: dict[str, Callable[[Any, int | None, int], Any]] = {
    "seed": seeded,
    "space": _own_space,
    "copy": lambda value, *_: copy.copy(value),
}


class _Reader(pickle.Unpickler):
    """A subclass only so that an instance can be given its own `persistent_load`."""


class _Writer(Pickler):
    def __init__(
        self,
        env: gym.Env,
        *,
        ours: bool = False,
        maker: tuple | None = None,
        swap: tuple[gym.Env, gym.Env] | None = None,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5, buffer_callback=self._keep_in_band)
        self.env, self.ours, self.maker, self.swap = env, ours, maker, swap
        self.base = (swap[1] if swap else env).unwrapped
        self.stock = is_stock(env)
        self.shows_pictures = any(holds_picture(layer.observation_space) for layer in layers(env))
        tabular = any(kind.__module__.startswith("gymnasium.envs.toy_text") for kind in type(self.base).__mro__)
        self.table = getattr(self.base, "P", None) if tabular else None
        self.parts: list[tuple[str, Any]] = []
        self.arrays: list[bytes] = []
        self.seen: dict[int, tuple[int, Any]] = {}

    def write(self) -> Frozen:
        self.dump(self.env)
        return Frozen(
            self.file.getvalue(), tuple(self.parts), tuple(self.arrays), self.maker is None, kept_layers(self.env)
        )

    def persistent_id(self, value: Any) -> int | None:
        if value is None or type(value) in (str, int, float, bool, tuple, list):
            return None
        if id(value) not in self.seen:
            if (part := self._part(value)) is None:
                return None
            self.seen[id(value)] = len(self.parts), value
            self.parts.append(part)
        return self.seen[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        if self.swap and value is self.swap[0]:
            return identity, (self.swap[1],)
        if isinstance(value, gym.Wrapper) and is_left_out(value):
            return identity, (value.env,)
        if value is self.base and self.maker:
            state = {name: x for name, x in self._state(value).items() if isinstance(x, _SETTINGS)}
            return *self.maker, {**state, "render_mode": self._render_mode(value)}, None, None, _set_attributes
        if is_surface(value):
            return reduce_surface(value)
        if self._is_written_by_attributes(value):
            return copyreg.__newobj__, (type(value),), self._state(value), None, None, _set_attributes  # type: ignore[attr-defined]
        return super().reducer_override(value)

    def _part(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, GENERATORS):
            return "seed", seeded(value, None, 0)
        if isinstance(value, type | EnvSpec) or value is self.table or (self.stock and isinstance(value, gym.Space)):
            return "share", value
        if type(value) in _PLAIN_SPACES:
            space = copy.copy(value)
            space._np_random = seeded(value._np_random or _UNUSED, None, 0)
            return "space", space
        if package(value) == "mujoco" and type(value).__name__ in ("MjModel", "MjData"):
            if self.stock and type(value).__name__ == "MjModel":
                return "share", value if self.ours else copy.copy(value)
            return "copy", copy.copy(value)
        return None

    def _is_written_by_attributes(self, value: Any) -> bool:
        if isinstance(value, gym.Env):
            return type(value).__getstate__ in (object.__getstate__, EzPickle.__getstate__)
        return isinstance(value, gym.Space) or type(value).__name__ == "MujocoRenderer"

    def _state(self, value: Any) -> dict[str, Any]:
        canvas = self.shows_pictures and not self.stock and getattr(self.base, "render_mode", None) != "human"
        state = {name: None if is_display(name, x, canvas) else x for name, x in vars(value).items()}
        if value is self.base and not self.stock:  # spaces that the class holds would be shared with the caller
            state = {
                name: getattr(value, name)
                for name in ("action_space", "observation_space")
                if isinstance(getattr(type(value), name, None), gym.Space)
            } | state
        if "_viewers" in state:
            state["_viewers"] = {}
        if "render_mode" in state:
            state["render_mode"] = self._render_mode(value)
        if (value is self.base or isinstance(value, gym.Space)) and state.get("_np_random") is None:
            state["_np_random"] = seeded(_UNUSED, None, 0)
        return state

    def _render_mode(self, value: Any) -> str | None:
        return value.render_mode if self.shows_pictures and value.render_mode != "human" else None

    def _keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_ARRAY_BYTES:
            return True
        self.arrays.append(bytes(buffer.raw()))
        return False


def _maker(base: gym.Env, factory: Factory | None) -> tuple | None:
    """A call that builds the inner env anew, as `(function, arguments)`."""
    if isinstance(base, EzPickle):
        return _construct, (type(base), base._ezpickle_args, base._ezpickle_kwargs)
    if factory:
        return _construct, (factory, (), {})
    if base.spec and (creator := base.spec.entry_point):
        return _construct, (load_env_creator(creator) if isinstance(creator, str) else creator, (), base.spec.kwargs)
    return None


def _construct(creator: Callable[..., gym.Env], args: tuple, kwargs: dict[str, Any]) -> gym.Env:
    windowless = {**kwargs, "render_mode": None} if kwargs.get("render_mode") == "human" else kwargs
    return creator(*args, **windowless).unwrapped


def _set_attributes(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
