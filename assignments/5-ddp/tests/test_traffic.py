from chain import check_step

from harness.checks import expect, on_ranks, remember
from minitrain.parallel.ddp import DDP
from stages import check_traffic


@on_ranks(2, 3, 4)
def test_three_rounds_cost_one_all_reduce(comm):
    model = check_step(comm, busy=[comm.size] * 3)
    want = 2 * sum(stage.gradients.nbytes for stage in model.units) * (comm.size - 1) // comm.size
    calls = ", ".join(f"{traffic.calls} × {name}" for name, traffic in comm.traffic.items())
    problem = f"A step of 3 units and 3 rounds sent {comm.bytes_sent} bytes, not {want}. It called {calls}."
    expect(comm.bytes_sent == want, problem, "reducing in every round, or gathering every rank's gradient.")
    check_traffic(
        comm, DDP, rounds=2, passes=2, likely=remember("an all-reduce is two passes, and a step needs one.")
    )
