from judge import check_time, own
from problem import TARGET


def test_the_target():
    check_time(own(), TARGET)
