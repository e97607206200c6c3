"""Freezing an env: its wrappers, its physics engine, and what it holds only in order to draw or log."""

import copy
import copyreg
import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.utils import EzPickle
lazy import pygame

from sverl_gym.copying import Frozen, Part, Writer, address, is_generator, placing, seeded, view_of
from sverl_gym.errors import RestoreError
from sverl_gym.features.tracing import layers
from sverl_gym.pickling import identity
from sverl_gym.simulator.stack import (
    env_name,
    is_left_out,
    is_stock,
    keeps_statistics,
    kept_layers,
    package,
    world_settings,
)

_PLAIN_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
_UNUSED = np.random.default_rng(0)
"""Stands in for a generator that has not been made yet, and would seed itself from the system on first use."""
_CANNOT_PICKLE = (TypeError, ValueError, RuntimeError, AttributeError, pickle.PicklingError)

type Factory = Callable[[], Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class FrozenEnv(Frozen):
    """A stack of wrappers and their env, without the wrappers that `is_left_out` names."""

    whole: bool
    """False if the inner env is built anew on thawing, and so must be reset."""
    layers: tuple[str, ...]


def freeze(env: gym.Env, *, ours: bool = False, statistics: bool = False) -> FrozenEnv | None:
    """The env as it stands, or None if part of its state cannot be copied.

    `ours` says that it is a thawed copy. With `statistics`, wrappers such as Monitor stay in.
    """
    try:
        return _EnvWriter(env, ours=ours, statistics=statistics).frozen()
    except _CANNOT_PICKLE:
        return None


def freeze_for_reset(
    env: gym.Env, *, factory: Factory | None = None, swap: tuple[gym.Env, gym.Env] | None = None
) -> FrozenEnv:
    """The env, good for starting episodes even where its present state cannot be copied.

    `swap` puts its second env in the place of its first.
    """
    try:
        return _EnvWriter(env, swap=swap).frozen()
    except _CANNOT_PICKLE as error:
        if frozen := freeze_as_new(env, factory, swap):
            return frozen
        raise RestoreError(
            f"{env_name(env)} cannot be copied ({error}), so it cannot be restored for rollouts. Pass a function that "
            "makes the env in place of the env itself. Without rollouts, states= still gives policy and value "
            "explanations."
        ) from error


def freeze_as_new(
    env: gym.Env, factory: Factory | None, swap: tuple[gym.Env, gym.Env] | None = None
) -> FrozenEnv | None:
    """The wrappers around a newly built inner env, which keeps the old one's settings. None if it cannot be built."""
    try:
        maker = _maker((swap[1] if swap else env).unwrapped, factory)
        return _EnvWriter(env, maker=maker, swap=swap).frozen() if maker else None
    except _CANNOT_PICKLE:
        return None


def fingerprints(env: gym.Env, wrappers_only: bool = False) -> dict[tuple[int, str], int | None]:
    """A hash of each attribute, by the depth of its layer and its name."""
    stack = layers(env)
    return {
        (depth, name): fingerprint(value, stack)
        for depth, layer in enumerate(stack[:-1] if wrappers_only else stack)
        for name, value in vars(layer).items()
        if name not in ("env", "_np_random", "_np_random_seed", "_cached_spec") and not isinstance(value, gym.Space)
    }


def fingerprint(value: Any, apart: Sequence[Any] = ()) -> int | None:
    """A hash of a value, or None if it cannot be pickled. Generators count as equal, and so do the objects `apart`."""
    if type(value) in (int, float, bool, str):
        return hash(repr(value))
    try:
        writer = _Fingerprinter(apart)
        writer.dump(value)
    except _CANNOT_PICKLE:
        return None
    return hash(writer.file.getvalue())


class _Fingerprinter(Writer):
    def __init__(self, apart: Sequence[Any]) -> None:
        super().__init__()
        self._apart = set(map(id, apart))

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return f"{value.shape}{hash(value.tobytes())}"
        drawing = package(value) == "pygame" and type(value).__name__ != "Rect"
        apart = id(value) in self._apart or isinstance(value, gym.Space | type | EnvSpec) or is_generator(value)
        return "" if apart or drawing else None


class _EnvWriter(Writer):
    def __init__(
        self,
        env: gym.Env,
        *,
        ours: bool = False,
        statistics: bool = False,
        maker: tuple | None = None,
        swap: tuple[gym.Env, gym.Env] | None = None,
    ) -> None:
        super().__init__()
        self.env, self.ours, self.statistics, self.maker, self.swap = env, ours, statistics or ours, maker, swap
        self.base: Any = (swap[1] if swap else env).unwrapped
        self.stock = is_stock(env)
        self.shows_pictures = any(_holds_picture(layer.observation_space) for layer in layers(env))
        tabular = any(kind.__module__.startswith("gymnasium.envs.toy_text") for kind in type(self.base).__mro__)
        self.table = getattr(self.base, "P", None) if tabular else None

    def frozen(self) -> FrozenEnv:
        return FrozenEnv(**vars(self.write(self.env)), whole=self.maker is None, layers=kept_layers(self.env))

    def part(self, value: Any) -> Part | None:
        shared = value is self.table or (self.maker is not None and value is self.maker[0])
        if shared or isinstance(value, EnvSpec) or (self.stock and isinstance(value, gym.Space)):
            return None, value
        if type(value) in _PLAIN_SPACES:
            space = copy.copy(value)
            space._np_random = seeded(value._np_random or _UNUSED, None, 0)
            return _own_space, space
        if _is_mujoco_struct(value):
            if self.stock and type(value).__name__ == "MjModel":
                return None, value if self.ours else copy.copy(value)
            return _own_copy, copy.copy(value)
        return super().part(value)

    def reducer_override(self, value: Any) -> Any:
        if self.swap and value is self.swap[0]:
            return identity, (self.swap[1],)
        if isinstance(value, gym.Wrapper) and is_left_out(value) and not (self.statistics and keeps_statistics(value)):
            # A wrapper outside it may have written its spaces here, as TimeFeatureWrapper does.
            return _in_place_of_wrapper, (value.env, value._observation_space, value._action_space)
        if isinstance(value, gym.vector.SyncVectorEnv):  # the functions that made its envs may hold anything
            return copyreg.__newobj__, (type(value),), vars(value) | {"env_fns": None}, None, None, _set_attributes  # type: ignore[attr-defined]
        if value is self.base and self.maker:
            return _construct, self.maker, self._settings(), None, None, _apply_settings
        if _is_surface(value):
            return pygame.image.frombytes, (pygame.image.tobytes(value, "RGBA"), value.get_size(), "RGBA")
        if self._is_written_by_attributes(value):
            return copyreg.__newobj__, (type(value),), self._state(value), None, None, _set_attributes  # type: ignore[attr-defined]
        return super().reducer_override(value)

    def reduce_array(self, array: np.ndarray) -> Any:
        """MuJoCo hands out arrays that look into its own memory."""
        owner = array.base.base if isinstance(array.base, np.ndarray) else array.base
        if (
            owner is not None
            and array.size
            and not self.stock
            and not isinstance(owner, bytes | bytearray | memoryview)
        ):
            for struct in filter(_is_mujoco_struct, vars(self.base).values()):
                for name in dir(struct):
                    field = getattr(struct, name, None)
                    if isinstance(field, np.ndarray) and 0 <= address(array) - address(field) < field.nbytes:
                        return _view_of_field, (struct, name, *placing(array, field))
        return super().reduce_array(array)

    def _is_written_by_attributes(self, value: Any) -> bool:
        if isinstance(value, gym.Env):
            return type(value).__getstate__ in (object.__getstate__, EzPickle.__getstate__)
        return isinstance(value, gym.Space) or type(value).__name__ == "MujocoRenderer"

    def _state(self, value: Any) -> dict[str, Any]:
        canvas = self.shows_pictures and not self.stock and getattr(self.base, "render_mode", None) != "human"
        state = {name: None if _is_display(name, x, canvas) else x for name, x in vars(value).items()}
        if value is self.base and not self.stock:  # spaces that the class holds would be shared with the caller
            state = {
                name: getattr(value, name)
                for name in ("action_space", "observation_space")
                if isinstance(getattr(type(value), name, None), gym.Space)
            } | state
        if "_viewers" in state:
            state["_viewers"] = {}
        if "results_writer" in state:  # Monitor
            state |= {"results_writer": None, "allow_early_resets": True}
        if "render_mode" in state:
            state["render_mode"] = self._render_mode(value)
        if (
            value is self.base or isinstance(value, gym.Space) or getattr(value, "unwrapped", None) is value
        ) and state.get("_np_random") is None:
            state["_np_random"] = seeded(_UNUSED, None, 0)
        return state

    def _settings(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """The plain attributes of the inner env, and the settings of its Box2D worlds."""
        state = self._state(self.base)
        worlds = {name: world_settings(x) for name, x in state.items() if type(x).__name__ == "b2World"}
        plain = {name: x for name, x in state.items() if _is_plain(x)}
        return plain | {"render_mode": self._render_mode(self.base)}, worlds

    def _render_mode(self, value: Any) -> str | None:
        return value.render_mode if self.shows_pictures and value.render_mode != "human" else None


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return bool(value) and all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | np.generic | np.ndarray | gym.Space | EnvSpec) or is_generator(value)


def _is_mujoco_struct(value: Any) -> bool:
    return type(value).__name__ in ("MjModel", "MjData") and package(value) == "mujoco"


def _holds_picture(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return any(map(_holds_picture, space.spaces.values() if isinstance(space.spaces, Mapping) else space.spaces))
    return sum(side >= 16 for side in space.shape or ()) >= 2


def _is_display(name: str, value: Any, keep_canvas: bool) -> bool:
    """Whether an attribute serves only to draw. With `keep_canvas`, observations may be drawn on its surfaces."""
    if type(value) in (list, tuple, dict):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    if _is_surface(value):
        return not keep_canvas
    if package(value) == "pygame":
        return type(value).__name__ in ("Clock", "Font", "Sound")
    return name == "viewer" or package(value) in ("pyglet", "matplotlib")


def _is_surface(value: Any) -> bool:
    return type(value).__name__ == "Surface" and package(value) == "pygame"


def _maker(base: Any, factory: Factory | None) -> tuple | None:
    """A call that builds the inner env anew, as `(function, arguments, keywords)`."""
    if package(base) == "sverl_gym":  # a lane of a vector env
        return None
    if factory:
        return factory, (), {}
    if base.spec and (creator := base.spec.entry_point):
        return load_env_creator(creator) if isinstance(creator, str) else creator, (), base.spec.kwargs
    if not isinstance(base, EzPickle):
        return None
    try:
        inspect.signature(type(base)).bind(*base._ezpickle_args, **base._ezpickle_kwargs)
    except TypeError:  # they are a parent's arguments, and what they set arrives with the settings
        return type(base), (), {}
    return type(base), base._ezpickle_args, base._ezpickle_kwargs


def _construct(creator: Callable[..., gym.Env], args: tuple, kwargs: dict[str, Any]) -> gym.Env:
    windowless = {**kwargs, "render_mode": None} if kwargs.get("render_mode") == "human" else kwargs
    return creator(*args, **windowless).unwrapped


def _apply_settings(env: Any, settings: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    plain, worlds = settings
    for name, value in plain.items():
        old: Any = vars(env).get(name)
        alike = type(old) is type(value) is np.ndarray and (old.shape, old.dtype) == (value.shape, value.dtype)
        if alike and old.flags.writeable:
            old[...] = value  # in place, for the sake of its views
        else:
            vars(env)[name] = value
    for name, world in worlds.items():
        for setting, value in world.items() if getattr(env, name, None) is not None else ():
            setattr(getattr(env, name), setting, value)


def _set_attributes(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _in_place_of_wrapper(env: gym.Env, observations: gym.Space | None, actions: gym.Space | None) -> gym.Env:
    if observations is None and actions is None:
        return env
    stand_in: Any = gym.Wrapper(env)
    stand_in._observation_space, stand_in._action_space = observations, actions
    return stand_in


def _view_of_field(struct: Any, name: str, *place: Any) -> np.ndarray:
    return view_of(getattr(struct, name), *place)


def _own_copy(value: Any, seed: int | None, index: int) -> Any:
    return copy.copy(value)


def _own_space(space: Any, seed: int | None, index: int) -> gym.Space:
    """A space with a generator of its own, which shares its bounds with the others."""
    own: Any = object.__new__(type(space))
    vars(own).update(vars(space), _np_random=seeded(space.np_random, seed, index))
    return own
