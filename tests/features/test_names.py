import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from sverl_gym.errors import InputError
from sverl_gym.features import find_actions, find_features, find_layout

CARTPOLE = ("cart_position", "cart_velocity", "pole_angle", "pole_angular_velocity")
ROBOTS = (
    "Hopper Walker2d HalfCheetah Swimmer Ant Humanoid HumanoidStandup Reacher InvertedPendulum InvertedDoublePendulum"
)
OTHERS = (
    "CartPole-v1 MountainCar-v0 MountainCarContinuous-v0 Pendulum-v1 Acrobot-v1 Blackjack-v1 Taxi-v4 FrozenLake-v1 "
    "CliffWalking-v1 LunarLander-v3 LunarLanderContinuous-v3 BipedalWalker-v3 Pusher-v5"
)
NAMED = OTHERS.split() + [f"{robot}-v{version}" for robot in ROBOTS.split() for version in (4, 5)]

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")


def features_of(env, features=None):
    return find_features(env, find_layout(env), features)


def showing(space, **attributes):
    env = gym.Env()
    vars(env).update(observation_space=space, action_space=spaces.Discrete(2), **attributes)
    return env


def transformed(function, size):
    return wrappers.TransformObservation(gym.make("CartPole-v1"), function, spaces.Box(-np.inf, np.inf, (size,)))


@pytest.mark.parametrize("env_id", NAMED)
def test_gymnasiums_envs_have_real_names(env_id):
    env = gym.make(env_id)
    names = features_of(env).names + find_actions(env).output_names
    assert not [name for name in names if name.startswith(("obs", "action"))]


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("with_root", [False, True])
def test_mujoco_names_point_at_the_simulators_own_numbers(version, with_root):
    contacts = {"use_contact_forces": True} if version == 4 else {}
    env = gym.make(f"Ant-v{version}", exclude_current_positions_from_observation=not with_root, **contacts)
    env.reset(seed=0)
    for _ in range(20):
        observation = env.step(np.full(8, 0.3))[0]
    reading, data = dict(zip(features_of(env).names, observation, strict=True)), env.unwrapped.data
    assert reading["root_z"] == data.joint("root").qpos[2]
    assert reading["root_y_angular_velocity"] == data.joint("root").qvel[4]
    assert reading["ankle_3_angle"] == data.joint("ankle_3").qpos[0]
    assert reading["hip_4_angular_velocity"] == data.joint("hip_4").qvel[0]
    assert [value for name, value in reading.items() if name.endswith("contact_force_z")][-13:] == list(
        data.cfrc_ext[1:, 5].clip(-1, 1)
    )
    assert find_actions(env).output_names[:3] == ("hip_4", "ankle_4", "hip_1")


@pytest.mark.parametrize("version", [4, 5])
def test_humanoids_later_blocks_are_named_in_place(version):
    env = gym.make(f"Humanoid-v{version}")
    env.reset(seed=0)
    observation = env.step(np.linspace(-0.4, 0.4, 17))[0]
    reading, data = dict(zip(features_of(env).names, observation, strict=True)), env.unwrapped.data
    assert reading["right_knee_torque"] == data.joint("right_knee").qfrc_actuator[0] != 0
    assert reading["pelvis_com_velocity_y"] == data.body("pelvis").cvel[4]
    assert reading["left_thigh_inertia_3"] == data.body("left_thigh").cinert[3]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda o: o[::-1], CARTPOLE[::-1]),
        (lambda o: o[[0, 2]], ("cart_position", "pole_angle")),
        (lambda o: np.append(o, np.random.default_rng().random()), (*CARTPOLE, "obs_4")),
        (lambda o: np.append(o, o[0]), (*CARTPOLE, "obs_4")),
        (lambda o: np.array([o[0] + o[1], o[3]]), ("obs_0", "pole_angular_velocity")),
        (lambda o: -o, ("obs_0", "obs_1", "obs_2", "obs_3")),
    ],
)
def test_names_follow_columns_and_are_dropped_where_a_column_changed(function, names):
    assert features_of(transformed(function, len(names))).names == names


def test_a_wrapper_that_only_shapes_rewards_keeps_all_names_and_is_left_untouched():
    class Shaped(gym.Wrapper):
        calls = 0

        def reset(self, **options):
            self.calls += 1
            return self.env.reset(**options)

        def step(self, action):
            self.calls += 1
            observation, reward, *rest = self.env.step(action)
            return observation, reward - abs(observation[0]) / self.unwrapped.x_threshold, *rest

    env = Shaped(gym.make("CartPole-v1"))
    assert features_of(env).names == CARTPOLE
    assert find_actions(env).output_names == ("push_left", "push_right")
    assert env.calls == 0 and env.unwrapped.state is None


def test_changed_meanings_get_neutral_names():
    class Mirrored(gym.Wrapper):
        def step(self, action):
            return self.env.step(1 - action)

    class Rewritten(type(gym.make("CartPole-v1").unwrapped)):
        def step(self, action):
            raise NotImplementedError

    assert find_actions(Mirrored(gym.make("CartPole-v1"))).output_names == ("action_0", "action_1")
    assert features_of(Rewritten()).names[0] == "obs_0"


@pytest.mark.parametrize("flatten", [False, True])
def test_a_sensor_is_one_feature_across_stacked_frames(flatten):
    env = wrappers.FrameStackObservation(wrappers.NormalizeObservation(gym.make("CartPole-v1")), 12)
    features = features_of(wrappers.FlattenObservation(env) if flatten else env)
    assert features.names == CARTPOLE
    assert features.owner.tolist() == [0, 1, 2, 3] * 12
    assert features.column_names[5] == "cart_velocity[1]"
    assert np.isnan(features.values(np.zeros((1, 48)))).all()


def test_a_sensor_is_one_feature_across_a_vecenvs_stacked_frames():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    from sverl_gym.simulator.vec_envs import plain_env

    features = features_of(plain_env(VecNormalize(VecFrameStack(make_vec_env("CartPole-v1"), 3))))
    assert features.names == CARTPOLE and features.owner.tolist() == [0, 1, 2, 3] * 3


def test_one_hot_numbers_are_one_feature_each():
    blackjack = features_of(wrappers.FlattenObservation(gym.make("Blackjack-v1")))
    assert blackjack.names == ("player_sum", "dealer_card", "usable_ace")
    assert np.bincount(blackjack.owner).tolist() == [32, 11, 2]
    lake = wrappers.TransformObservation(gym.make("FrozenLake-v1"), lambda s: np.eye(16)[s], spaces.Box(0, 1, (16,)))
    assert len(features_of(lake)) == 1


def test_time_features_are_named():
    from sb3_contrib.common.wrappers import TimeFeatureWrapper

    assert features_of(wrappers.TimeAwareObservation(gym.make("CartPole-v1"))).names == (*CARTPOLE, "time")
    assert features_of(TimeFeatureWrapper(gym.make("CartPole-v1"))).names == (*CARTPOLE, "time_left")


def test_dict_keys_name_their_columns_also_when_flattened():
    goal = spaces.Dict({"xy": spaces.Box(0, 1, (2,)), "kind": spaces.Discrete(3)})
    env = showing(spaces.Dict({"goal": goal, "speed": spaces.Box(0, 1, (1,))}))
    names = ("goal.kind", "goal.xy_0", "goal.xy_1", "speed")
    assert features_of(env).names == features_of(wrappers.FlattenObservation(env)).names == names
    assert features_of(env, "keys").names == ("goal.kind", "goal.xy", "speed")
    assert features_of(env, {"target": "goal"}).owner.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("shape", "height_axis"), [((40, 40), 0), ((210, 160, 3), 0), ((4, 84, 84), 1), ((2, 30, 90, 3), 1)]
)
def test_an_image_is_cut_into_patches_across_channels_and_frames(shape, height_axis):
    features = features_of(showing(spaces.Box(0, 255, shape, np.uint8)))
    owner = np.moveaxis(features.owner.reshape(shape), (height_axis, height_axis + 1), (-2, -1))
    assert 16 <= len(features) <= 36
    assert (owner == features.cells).all()
    for feature in range(len(features)):
        rows, columns = np.nonzero(features.cells == feature)
        assert len(rows) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1)


def test_the_picture_is_the_newest_frame():
    frames = np.random.default_rng(0).integers(256, size=(2, 20, 30, 3), dtype=np.uint8)
    features = features_of(showing(spaces.Box(0, 255, frames.shape, np.uint8)))
    np.testing.assert_array_equal(features.picture(frames.ravel()), frames[-1])


def test_an_env_may_name_its_own_features_actions_and_board():
    env = showing(spaces.MultiBinary(6), feature_names="abcdef", action_names=["no", "yes"], board_shape=(2, 3))
    features = features_of(env)
    assert features.names == tuple("abcdef") and features.cells.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert features_of(env, "rows").cells.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert find_actions(env).output_names == ("no", "yes")


@pytest.mark.parametrize(
    ("shape", "channel_axis"), [((10, 10, 4), 2), ((4, 10, 10), 0), ((6, 7, 3), 2), ((3, 6, 7), 0), ((12, 8, 8), 0)]
)
def test_a_board_with_channels_is_named_by_row_column_and_channel(shape, channel_axis):
    env, observation = showing(spaces.Box(0, 1, shape, np.int8)), np.zeros(shape)
    board = np.moveaxis(observation, channel_axis, -1)
    board[5, 3, 2] = 1
    for features in (features_of(env), features_of(wrappers.FlattenObservation(env))):
        assert features.names[observation.argmax()] == "row_5_col_3_channel_2"
        assert features.cells[5, 3, 2] == observation.argmax()
        np.testing.assert_array_equal(features.picture(observation.ravel()), board)
    assert features_of(env, "rows").names == tuple(f"row_{row}" for row in range(len(board)))


def test_board_shape_says_where_the_channels_are():
    assert features_of(showing(spaces.MultiBinary((5, 5, 3)), board_shape=(5, 3))).names[1] == "row_0_col_1_channel_0"
    assert features_of(showing(spaces.MultiBinary(12), board_shape=(2, 3, 2))).names[3] == "row_0_col_1_channel_1"


def test_a_list_under_a_key_names_its_columns():
    env = showing(spaces.Dict({"cash": spaces.Box(0, 1, (1,)), "market": spaces.Box(0, 1, (3,))}))
    market = {"market": ["price", "volume", "spread"]}
    for seen in (env, wrappers.FlattenObservation(env)):
        features = features_of(seen, market)
        assert features.names == features.column_names == ("cash", "price", "volume", "spread")
    assert features_of(env, {"depth": ["volume", "spread"]} | market).owner.tolist() == [1, 2, 0, 0]
    assert features_of(env, {"market": ["market_0", "market_1"]}).names == ("market", "cash", "market_2")
    for names, message in (
        (["price", "volume"], "2 names for 'market', which has 3"),
        (["price", "cash", "spread"], "Two features would be called 'cash'"),
        (["market_0", "market_1", "markt_2"], "Did you mean 'market_2'"),
    ):
        with pytest.raises(InputError, match=message):
            features_of(env, {"market": names})


def test_a_cell_of_minigrids_view_is_one_feature():
    from minigrid.wrappers import ImgObsWrapper

    env = ImgObsWrapper(gym.make("MiniGrid-Empty-5x5-v0"))
    features = features_of(env)
    assert features.owner.tolist() == np.repeat(range(49), 3).tolist()
    assert features.names[features.cells[6, 3]] == "cell_3_6"  # the agent, at the bottom of its view
    assert find_actions(env).output_names[:3] == ("left", "right", "forward")


def test_highways_table_is_named_by_vehicle():
    env = gym.make("highway_env:highway-fast-v0")
    assert features_of(env).names[5:8] == ("vehicle_1_presence", "vehicle_1_x", "vehicle_1_y")
    assert features_of(env, "rows").names == ("ego", "vehicle_1", "vehicle_2", "vehicle_3", "vehicle_4")
    assert find_actions(env).output_names[1] == "idle"


@pytest.mark.parametrize(
    ("space", "names"),
    [
        (spaces.Discrete(2, start=-1), ("action_-1", "action_0")),
        (spaces.MultiDiscrete([2, 1], start=[1, 5]), ("action_0=1", "action_0=2", "action_1=5")),
        (spaces.MultiBinary(2), ("action_0", "action_1")),
        (spaces.Box(0, 1, (1, 2)), ("action_0", "action_1")),
    ],
)
def test_outputs_of_each_action_space(space, names):
    env = showing(spaces.Discrete(2))
    env.action_space = space
    actions = find_actions(env)
    assert actions.output_names == names and actions.n_outputs == len(names)
