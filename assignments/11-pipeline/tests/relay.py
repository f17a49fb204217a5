"""Drive a Pipeline as the Engine does, with stages and a group that note all that is asked of them."""

import weakref
from contextlib import contextmanager

import numpy as np
from orders import written

from harness.checks import expect, expect_close, random, remember
from minitrain import nn
from minitrain.comm import CollectiveMismatch, CollectiveTimeout
from minitrain.parallel.pipeline import Pipeline
from minitrain.parallel.schedules import Instruction, stage_ranks

WIDTHS = 5, 8, 6, 7, 4, 9, 3, 10, 2  # No two boundaries are alike.


class Group:
    """A Communicator with only the calls that an executor may make. `events` gets each one."""

    def __init__(self, comm, events):
        self.comm, self.rank, self.size, self.events = comm, comm.rank, comm.size, events

    def start_send(self, message, destination):
        expect(destination != self.rank, "A rank sent to itself.", remember("such a message needs no MPI."))
        self.events.append(("send", destination))
        self.comm.start_send(message, destination)

    def receive_message(self, source):
        expect(source != self.rank, "A rank received from itself.", remember("such a message needs no MPI."))
        self.events.append(("receive", source))
        return self.comm.receive_message(source)

    def finish_sends(self):
        self.events.append(("finish", None))
        self.comm.finish_sends()

    def __getattr__(self, name):
        rule = remember("start_send, receive_message and finish_sends are all that an executor may call.")
        expect(False, f"The executor used group.{name}.", rule)


class Cache:
    def __init__(self, number, x):
        self.number, self.x, self.dy = number, x, None


class Stage:
    """Stands in for a ShardedModel: y = sin(x W)."""

    def __init__(self, number, bench):
        self.number, self.bench, self.weight = number, bench, bench.weights[number]
        self.gradient = np.zeros_like(self.weight)

    def forward(self, x, context):
        number = context.step  # The bench numbers its micro-batches so.
        self.bench.begins(Instruction("F", number, self.number))
        self.check("x", x, number, self.bench.xs[number][self.number])
        self.bench.draws.append((self.number, context.use("dropout")[1]))
        cache = Cache(number, x)
        self.bench.alive.append((number, self.number, "cache", weakref.ref(cache)))
        return None if x is None else np.sin(x @ self.weight), [cache]

    def backward(self, dy, caches, *, last):
        likely = "a backward pass empties the list that it is given, so B must get a copy if a W follows."
        expect(caches, "A pass got an empty list of caches.", likely)
        cache, bench = caches.pop(), self.bench
        number, kind = cache.number, "B" if cache.dy is None else "W"
        bench.begins(Instruction(kind, number, self.number))
        bench.lasts.append(last)
        self.check("dy", dy, number, bench.dys[number][self.number])
        cache.dy = "seen"
        if dy is None:
            return None
        bench.alive.append((number, self.number, "dy", weakref.ref(dy)))
        inner = dy * np.cos(cache.x @ self.weight)
        return inner @ self.weight.T if kind == "B" else None

    def check(self, name, got, number, want):
        what = f"The {name} of micro-batch {number} in stage {self.number}"
        if want is None:
            expect(got is None, f"{what} should be None.")
            return
        likely = "the pass got an array that was meant for another pass."
        expect(
            isinstance(got, np.ndarray), f"{what} is a {type(got).__name__}.", remember("layers take arrays.")
        )
        rule = remember("an array must travel as it is.")
        expect(got.dtype == want.dtype, f"{what} is {got.dtype}, but should be {want.dtype}.", rule)
        expect_close(what, got, want, likely, tolerance=1e-5)


@contextmanager
def ending(comm):
    """The ranks meet afterwards, as they do in the Engine."""
    try:
        yield
        comm.with_own_counters().barrier()
    except (CollectiveMismatch, CollectiveTimeout) as error:
        text = str(error).replace("\nIf it is only slow, raise --timeout.", "")
        likely = "a result was never sent, a message was received and then lost, or two ranks both wait for a send."
        expect(False, f"The ranks ended in a deadlock: {text}", likely)


class Bench:
    def __init__(self, comm, schedule, dtype=np.float64):
        self.comm, self.homes, self.dtype, self.steps = comm, stage_ranks(schedule), dtype, 0
        self.events, self.inside, self.before_pass = [], None, lambda: None
        self.weights = [
            (random("weight", s).normal(size=WIDTHS[s : s + 2]) / 2).astype(dtype)
            for s in range(len(self.homes))
        ]
        self.is_split = any(each.kind == "W" for each in schedule[0])
        stages = {s: Stage(s, self) for s, rank in enumerate(self.homes) if rank == comm.rank}
        self.pipeline = Pipeline(stages, self.homes, Group(comm, self.events), self.is_split)

    def begins(self, instruction):
        self.before_pass()
        if instruction.kind == "B":
            rule = remember("each B pass runs inside `with around_backward(micro_batch):`.")
            expect(self.inside == instruction.micro_batch, f"{instruction} ran without its wrapper.", rule)
        else:
            expect(self.inside is None, f"{instruction} ran inside around_backward, which is only for B.")
        self.events.append(("pass", instruction))

    @property
    def passes(self):
        return [what for event, what in self.events if event == "pass"]

    @contextmanager
    def around_backward(self, number):
        self.inside = number
        yield
        self.inside = None

    def loss_gradient(self, number, y):
        Stage(len(self.homes) - 1, self).check("y", y, number, self.xs[number][-1])
        self.losses.append(number)
        if y is None:
            return None
        self.alive.append((number, len(self.homes) - 1, "y", weakref.ref(y)))
        return self.dys[number][-1].copy()

    def prepare(self, sizes):
        """Every stage's x and dy, as one process finds them. A micro-batch of no rows is None."""
        self.xs, self.dys, self.lasts, self.losses, self.draws, self.alive = [], [], [], [], [], []
        self.steps += 1
        self.events.clear()
        for number, rows in enumerate(sizes):
            rng = random("batch", self.steps, number)
            xs = [rng.normal(size=(rows, WIDTHS[0])).astype(self.dtype)]
            for weight in self.weights:
                xs.append(np.sin(xs[-1] @ weight))
            dys = [rng.normal(size=xs[-1].shape).astype(self.dtype)]
            for x, weight in zip(xs[-2:0:-1], self.weights[:0:-1], strict=True):
                dys.insert(0, dys[0] * np.cos(x @ weight) @ weight.T)
            self.xs.append(xs if rows else [None] * len(xs))
            self.dys.append(dys if rows else [None] * len(dys))

    def step(self, schedule, sizes):
        """Micro-batches of so many rows."""
        self.prepare(sizes)
        own, before = schedule[self.comm.rank], self.comm.bytes_sent
        inputs = [(xs[0], nn.Context(step=number, draws={})) for number, xs in enumerate(self.xs)]
        with ending(self.comm):
            self.pipeline.run(list(own), inputs, self.loss_gradient, self.around_backward)

        problem = f"The rank ran\n  {written(self.passes)}, but its list is\n  {written(own)}."
        expect(self.passes == own, problem, remember("each instruction is one pass, in the list's order."))
        want = [each.micro_batch for each in own if each.kind == "F" and each.stage == len(self.homes) - 1]
        rule = remember("call it once for each forward pass of the last stage.")
        expect(self.losses == want, f"loss_gradient was called for {self.losses}, and not {want}.", rule)
        final = {each.stage: each for each in own}.values()
        marked = [
            each for each, last in zip([e for e in own if e.kind != "F"], self.lasts, strict=True) if last
        ]
        problem = f"`last` was true for [{written(marked)}], but should be for [{written(final)}]."
        expect(set(marked) == set(final), problem, remember("each stage has a final instruction of its own."))
        if any(event == "send" for event, _ in self.events):
            calls = [event for event, _ in self.events if event in ("send", "finish")]
            rule = remember("the step ends with finish_sends, after which the caller may change the arrays.")
            expect(calls[-1] == "finish", "`run` returned with sends still under way.", rule)

        leaving = [(each, to) for each in own if (to := self.receiver(each))]
        width = {"F": lambda stage: WIDTHS[stage + 1], "B": lambda stage: WIDTHS[stage]}
        want = sum(sizes[k] * width[kind](s) for (kind, k, s), _ in leaving) * np.dtype(self.dtype).itemsize
        rule = remember("a boundary between ranks passes one y and one dx, each as the `array` of a Message.")
        sent = self.comm.bytes_sent - before
        expect(sent == want, f"The rank sent {sent:,} bytes of arrays, but should send {want:,}.", rule)

    def receiver(self, instruction):
        """The pass on another rank that needs this one's result, if there is one."""
        kind, number, stage = instruction
        to = stage + {"F": 1, "B": -1, "W": 0}[kind]
        is_remote = 0 <= to < len(self.homes) and self.homes[to] != self.homes[stage]
        return Instruction(kind, number, to) if is_remote else None
