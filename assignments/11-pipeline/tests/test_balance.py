from itertools import combinations, pairwise

from harness.checks import expect, random, remember
from minitrain.engine.balancing import balanced_starts


def cost(work, chosen):
    return sum(sum(work[start:stop]) ** 2 for start, stop in pairwise([*chosen, len(work)]))


def check(work, starts, stages, best, likely):
    problem = f"For work {work}, starts {starts} and {stages} stage(s)"
    try:
        got = list(balanced_starts(list(work), list(starts), stages))
    except (TypeError, IndexError, KeyError) as error:
        if max(work) < 1e6:
            raise
        expect(False, f"{problem}, there was an error: {error!r}.", likely)
    problem += f", the result is {got}"
    is_choice = len(got) == stages and got[0] == 0 and got == sorted(set(got)) and set(got[1:]) <= set(starts)
    rule = remember("it must be 0 and then different members of `starts`, one for each stage, rising.")
    expect(is_choice, f"{problem}.", likely if max(work) >= 1e6 else rule)
    problem += f", with Σ work² = {cost(work, got):g}. But {best} has {cost(work, best):g}."
    expect(cost(work, got) <= cost(work, best) * (1 + 1e-12), problem, likely)


def against_every_choice(unit, likely):
    rng = random("chains")
    for _ in range(150):
        work = (unit * rng.integers(10, size=9).astype(float)).tolist()
        starts, stages = sorted(rng.permutation(range(1, 9))[:6].tolist()), int(rng.integers(1, 8))
        choices = ([0, *choice] for choice in combinations(starts, stages - 1))
        check(work, starts, stages, min(choices, key=lambda choice: cost(work, choice)), likely)


def test_short_chains():
    against_every_choice(1, "the cuts were chosen one by one, or for the largest stage alone.")


def test_the_work_of_real_layers():
    """A block of a large model makes about 10¹² multiply-adds for a window."""
    against_every_choice(
        1e12, "a large number stands for infinity, or 64-bit integers overflow. Use math.inf."
    )


def test_a_chain_too_long_to_try_every_choice():
    rng = random("long")
    work = [float(part) for _ in range(16) for part in rng.multinomial(60, [1 / 6] * 6)]
    check(work, list(range(1, 96)), 16, list(range(0, 96, 6)), "some choices are never considered.")
