import pytest

from tests.judging.mixes import try_mix


@pytest.mark.parametrize("seed", range(3))
def test_a_random_mix_of_traits_gives_the_closed_form(seed):
    assert try_mix(seed) == "right"
