"""Names of the features and actions of well-known envs. Every function takes an unwrapped env."""

from typing import Any

# The lander's legs are numbered: the first is often called its left, but is drawn on the right.
_LANDER = "x_position y_position x_velocity y_velocity angle angular_velocity leg_1_contact leg_2_contact"
_WALKER_LEG = "hip_{0}_angle hip_{0}_velocity knee_{0}_angle knee_{0}_velocity leg_{0}_contact "
_FEATURES = {
    "CartPoleEnv": "cart_position cart_velocity pole_angle pole_angular_velocity",
    "MountainCarEnv": "position velocity",
    "Continuous_MountainCarEnv": "position velocity",
    "PendulumEnv": "cos_angle sin_angle angular_velocity",
    "AcrobotEnv": "cos_angle_1 sin_angle_1 cos_angle_2 sin_angle_2 angular_velocity_1 angular_velocity_2",
    "BlackjackEnv": "player_sum dealer_card usable_ace",
    "LunarLander": _LANDER,
    "BipedalWalker": "hull_angle hull_angular_velocity x_velocity y_velocity "
    + _WALKER_LEG.format(1)
    + _WALKER_LEG.format(2)
    + " ".join(f"lidar_{ray}" for ray in range(10)),
    "InvertedPendulumEnv": "cart_position pole_angle cart_velocity pole_angular_velocity",
    "InvertedDoublePendulumEnv": "cart_position sin_angle_1 sin_angle_2 cos_angle_1 cos_angle_2 cart_velocity "
    "angular_velocity_1 angular_velocity_2 cart_constraint_force hinge_1_constraint_force hinge_2_constraint_force",
    "ReacherEnv": "cos_angle_1 cos_angle_2 sin_angle_1 sin_angle_2 target_x target_y angular_velocity_1 "
    "angular_velocity_2 fingertip_to_target_x fingertip_to_target_y fingertip_to_target_z",
}
_ACTIONS = {
    "CartPoleEnv": "push_left push_right",
    "MountainCarEnv": "accelerate_left coast accelerate_right",
    "Continuous_MountainCarEnv": "force",
    "PendulumEnv": "torque",
    "AcrobotEnv": "negative_torque no_torque positive_torque",
    "BlackjackEnv": "stick hit",
    "TaxiEnv": "south north east west pickup dropoff",
    "FrozenLakeEnv": "left down right up",
    "CliffWalkingEnv": "up right down left",
    "LunarLander": "nothing left_engine main_engine right_engine",
    "BipedalWalker": "hip_1 knee_1 hip_2 knee_2",
    "CarRacing": "nothing steer_right steer_left gas brake",
}
_CONTINUOUS_VARIANTS = {"LunarLander": "main_engine side_engines", "CarRacing": "steering gas brake"}

# How many leading coordinates each MuJoCo robot leaves out of its observation by default.
_ROOT_COORDINATES = {
    "HopperEnv": 1,
    "Walker2dEnv": 1,
    "HalfCheetahEnv": 1,
    "SwimmerEnv": 2,
    "AntEnv": 2,
    "HumanoidEnv": 2,
    "HumanoidStandupEnv": 2,
}
_FREE_JOINT, _SLIDE_JOINT, _HINGE_JOINT = 0, 2, 3


def packed_features(env: Any) -> dict[str, int]:
    """For an env whose one integer packs several numbers: each number's name, and how many values it takes."""
    for cls in type(env).__mro__:
        match _gymnasium_name(cls):
            case "TaxiEnv":
                return {"row": 5, "column": 5, "passenger": 5, "destination": 4}
            case "FrozenLakeEnv":
                return {"row": int(env.nrow), "column": int(env.ncol)}
            case "CliffWalkingEnv":
                return {"row": int(env.shape[0]), "column": int(env.shape[1])}
    return {}


def feature_names(env: Any, n_columns: int) -> list[str] | None:
    """One name per column of the env's own observation, or None if they are not known."""
    family = _family(env)
    if family in ("ReacherEnv", "InvertedDoublePendulumEnv"):
        names = _FEATURES[family].split()[:n_columns]  # v5 drops the last entries, which are always zero
    elif family in _FEATURES:
        names = _FEATURES[family].split()
    elif family in _ROOT_COORDINATES:
        names = _robot_features(env, _ROOT_COORDINATES[family])
    elif family == "PusherEnv":
        positions, velocities = _joint_features(env.model)
        places = [f"{body}_{axis}" for body in ("fingertip", "object", "goal") for axis in "xyz"]
        names = positions[:7] + velocities[:7] + places
    elif type(table := getattr(env, "observation_type", None)).__name__ == "KinematicObservation":
        vehicles = ["ego", *(f"vehicle_{row}" for row in range(1, table.vehicles_count))]  # type: ignore[union-attr]
        names = [f"{vehicle}_{column}" for vehicle in vehicles for column in table.features]  # type: ignore[union-attr]
    else:
        return None
    return names if len(set(names)) == len(names) == n_columns else None


def action_names(env: Any) -> list[str] | None:
    """One name per action, or per dimension of a continuous action, or None if they are not known."""
    family = _family(env)
    if family in _CONTINUOUS_VARIANTS and env.continuous:
        return _CONTINUOUS_VARIANTS[family].split()
    if family in _ACTIONS:
        return _ACTIONS[family].split()
    if family and hasattr(env, "model"):
        return [_snake(env.model.joint(int(joint)).name) for joint in env.model.actuator_trnid[:, 0]]
    if is_minigrid(env):
        return [action.name for action in env.actions][: env.action_space.n]
    if type(getattr(env, "action_type", None)).__name__ == "DiscreteMetaAction":
        return [name.lower() for _, name in sorted(env.action_type.actions.items())]
    if hasattr(env, "get_action_meanings"):
        return [name.lower() for name in env.get_action_meanings()]
    return None


def is_minigrid(env: Any) -> bool:
    return any(cls.__name__ == "MiniGridEnv" for cls in type(env).__mro__)


def _gymnasium_name(cls: type) -> str:
    return cls.__name__ if cls.__module__.startswith("gymnasium.envs.") else ""


def _family(env: Any) -> str:
    """The Gymnasium class that decides what the env's numbers mean; empty if a subclass may have changed that."""
    for cls in type(env).__mro__:
        if name := _gymnasium_name(cls):
            return "" if name == "MujocoEnv" else name
        if vars(cls).keys() & {"step", "_get_obs", "_get_ob"}:
            break
    return ""


def _robot_features(env: Any, root_coordinates: int) -> list[str]:
    positions, velocities = _joint_features(env.model)
    skipped = root_coordinates if getattr(env, "_exclude_current_positions_from_observation", True) else 0
    structure = getattr(env, "observation_structure", None)  # new in v5, which leaves out the world and the root
    bodies = [_snake(env.model.body(i).name) or f"body_{i}" for i in range(bool(structure), env.model.nbody)]
    actuated = velocities[6:] if structure else velocities
    blocks = {
        "cinert": [f"{body}_inertia_{i}" for body in bodies for i in range(10)],
        "cvel": [f"{body}_com_{kind}_{x}" for body in bodies for kind in ("spin", "velocity") for x in "xyz"],
        "qfrc_actuator": [name.replace("angular_velocity", "torque").replace("velocity", "force") for name in actuated],
        "cfrc_ext": [f"{body}_contact_{kind}_{x}" for body in bodies for kind in ("torque", "force") for x in "xyz"],
    }
    if structure:
        included = [block for block in blocks if structure.get(block)]
    elif "Humanoid" in _family(env):
        included = list(blocks)
    else:
        included = ["cfrc_ext"] if getattr(env, "_use_contact_forces", False) else []
    return positions[skipped:] + velocities + [name for block in included for name in blocks[block]]


def _joint_features(model: Any) -> tuple[list[str], list[str]]:
    """Names of the entries of MuJoCo's `qpos` and `qvel`."""
    positions, velocities = [], []
    for index, kind in enumerate(model.jnt_type):
        joint = _snake(model.joint(index).name) or f"joint_{index}"
        if kind == _FREE_JOINT:
            positions += [f"{joint}_{x}" for x in "xyz"] + [f"{joint}_orientation_{x}" for x in "wxyz"]
            velocities += [f"{joint}_{x}_{rate}" for rate in ("velocity", "angular_velocity") for x in "xyz"]
        elif kind == _SLIDE_JOINT:
            positions.append(f"{joint}_position")
            velocities.append(f"{joint}_velocity")
        elif kind == _HINGE_JOINT:
            positions.append(f"{joint}_angle")
            velocities.append(f"{joint}_angular_velocity")
    return positions, velocities


def _snake(name: str) -> str:
    return name.removesuffix("_joint").lower()
