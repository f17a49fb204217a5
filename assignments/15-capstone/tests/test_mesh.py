from judge import built_in, check_time
from problem import GOOD_MESH


def test_the_step_is_short_enough():
    check_time(built_in(), GOOD_MESH)
