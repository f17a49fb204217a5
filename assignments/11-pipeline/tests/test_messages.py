import numpy as np
from relay import Group, ending

from harness.checks import expect, expect_close, on_ranks, random, remember
from minitrain.comm.messages import Message
from minitrain.parallel.pipeline import Pipeline
from minitrain.parallel.schedules import Instruction


def array_for(instruction):
    return random(instruction).normal(size=(2 + instruction.micro_batch, 3)).astype(np.float32)


@on_ranks(2, 3)
def test_messages_are_taken_in_another_order_than_they_were_sent(comm):
    homes = [*range(comm.size), *reversed(range(comm.size))]  # A V, so two neighbouring stages share a rank.
    own = {stage: None for stage, rank in enumerate(homes) if rank == comm.rank}
    pipeline = Pipeline(own, homes, Group(comm, []))
    routes = [
        (stage, Instruction(kind, number, stage + way))
        for number in range(3)
        for stage in range(len(homes))
        for kind, way in (("F", 1), ("B", -1))
        if 0 <= stage + way < len(homes)
    ]
    for turn in range(2):
        with ending(comm):
            for stage, to in routes:
                if stage in own:
                    pipeline._send(to, Message(array_for(to) + turn, {"for": str(to)}))
            for index in random("taken", comm.rank, turn).permutation(len(routes)):
                stage, to = routes[index]
                if to.stage in own:
                    got = pipeline._receive(to, stage)
                    expect(isinstance(got, Message), "_receive must return a Message.")
                    likely = (
                        "it is another pass's message. They arrive as they were sent, not as they are needed."
                    )
                    suspects = {"it is the last step's message, which was never removed.": array_for(to)}
                    expect_close(
                        f"The array for {to}", got.array, array_for(to) + turn, likely, suspects=suspects
                    )
                    rule = remember("the array and the note must arrive as they were given.")
                    expect(got.array.dtype == np.float32, f"The array became {got.array.dtype}.", rule)
                    expect(got.note == {"for": str(to)}, f"The note for {to} is {got.note!r}.", rule)
            comm.finish_sends()
