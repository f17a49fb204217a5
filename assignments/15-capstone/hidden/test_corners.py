from design import my_schedule
from judge import checked

from harness.checks import expect
from minitrain.parallel.schedules import most_held


def test_any_number_of_ranks_and_micro_batches():
    for ranks in 2, 3, 5, 7:
        checked(ranks, [1, ranks - 1, ranks + 1, 2 * ranks + 3])


def test_memory_does_not_grow_with_the_batch():
    for ranks in 2, 3:
        held = max(map(most_held, checked(ranks, [41])[0]))
        problem = f"For P = {ranks} and m = 41 a rank holds {held:g} micro-batches, and may hold {4 * ranks}."
        expect(held <= 4 * ranks, problem, "nothing limits how far the F passes run ahead of the W passes.")


def test_the_same_lists_every_time():
    is_same = my_schedule(3, 7, 1) == my_schedule(3, 7, 1)
    expect(is_same, "Two calls gave different schedules, and so would two ranks.", "it draws without a seed.")
