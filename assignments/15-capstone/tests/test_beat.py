from judge import check_time, own
from problem import BEST_BUILT_IN

from harness.checks import post


def test_no_built_in_schedule_is_as_fast():
    row = own()
    post("Seconds per step", round(row["step_seconds"], 4), lower_is_better=True)
    post("GB per GPU", round(row["needed_bytes"] / 1e9, 2), lower_is_better=True)
    check_time(row, BEST_BUILT_IN)
