"""What an env holds in order to draw. Copies do without it, unless their observations are pictures."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
lazy import pygame

from sverl_gym.simulator.stack import package


def holds_picture(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return any(map(holds_picture, space.spaces.values() if isinstance(space.spaces, Mapping) else space.spaces))
    return sum(side >= 16 for side in space.shape or ()) >= 2


def is_display(name: str, value: Any, keep_canvas: bool) -> bool:
    """Whether an attribute serves only to draw. With `keep_canvas`, observations may be drawn on its surfaces."""
    if type(value) in (list, tuple, dict):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    if is_surface(value):
        return not keep_canvas
    if package(value) == "pygame":
        return type(value).__name__ in ("Clock", "Font", "Sound")
    return name == "viewer" or package(value) in ("pyglet", "matplotlib")


def is_surface(value: Any) -> bool:
    return package(value) == "pygame" and type(value).__name__ == "Surface"


def reduce_surface(surface: Any) -> tuple:
    """A pygame surface as `__reduce__` would give it, if it had one."""
    return pygame.image.frombytes, (pygame.image.tobytes(surface, "RGBA"), surface.get_size(), "RGBA")
