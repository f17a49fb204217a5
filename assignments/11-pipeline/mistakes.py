"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

# It sends as early as it can, where the reference sends as late as it can.
PLAIN = {
    "Pipeline.__init__": """
super().__init__(model, observations)
self.group, self.schedule, self.queue, self.inbox = group, schedule, [], None
self.steps = schedule(group.rank, group.size)
self.upcoming, self.dx = next(self.steps), None
""",
    "Pipeline.forward": """
rank, is_last = self.group.rank, self.group.rank == self.group.size - 1
if rank > 0:
    parcel, self.dx = self.group.send_receive(self.dx, rank - 1, rank - 1), None
    x = parcel.array
    if context.draws is not None:
        context.draws.update(parcel.note)
elif x is not None:
    x = x.copy()
y, caches = self.model.forward(x, context)
if context.training:
    self.most_in_flight = max(self.most_in_flight, len(self.queue) + 1)
    self.upcoming = next(self.steps)
if is_last:
    return y, caches
source = rank + 1 if context.training and self.upcoming == BACKWARD else None
self.inbox = self.group.send_receive(Message(y, context.draws or {}), rank + 1, source)
return None, caches
""",
    "Pipeline.backward": """
self.queue += [owed] if owed else []
rank = self.group.rank
while self.queue and (self.upcoming == BACKWARD or owed is None):
    oldest = self.queue.pop(0)
    if self.dx:
        self.group.send_receive(self.dx, rank - 1, None)
    if rank < self.group.size - 1:
        oldest.dy, self.inbox = (self.inbox or self.group.send_receive(None, 0, rank + 1)).array, None
    dx = self.run_backward(oldest, oldest.dy)
    self.dx, self.upcoming = Message(dx) if rank else None, next(self.steps)
if owed and owed.last:
    self.drain()
""",
    "Pipeline.drain": """
self.backward(None)
if self.dx:
    self.group.send_receive(self.dx, self.group.rank - 1, None)
self.steps = self.schedule(self.group.rank, self.group.size)
self.upcoming, self.dx = next(self.steps), None
""",
}

MISTAKES = [
    Mistake(
        "one forward pass too many",
        "schedules",
        "holds more activations than it must",
        edits={"one_forward_one_backward": ("stages - 1 - stage", "stages - stage")},
    ),
    Mistake(
        "a stage does two things at once",
        "bubble",
        "and for its own stage",
        edits={"end_times": ("max([free[stage], ", "max([0, ")},
    ),
    Mistake(
        "greedy cuts",
        "balance",
        "chosen one by one",
        {
            "balanced_starts": """
chosen = [0]
for k in range(1, stages):
    left = [start for start in starts if start > chosen[-1]]
    left = left[: len(left) - (stages - 1 - k)]
    chosen.append(min(left, key=lambda start: abs(sum(work[:start]) - k * sum(work) / stages)))
return chosen
"""
        },
    ),
    Mistake(
        "activations widened",
        "evaluate",
        "must travel as it is",
        edits={"Pipeline.forward": ("Message(y,", "Message(y.astype(float),")},
    ),
    Mistake(
        "outputs broadcast",
        "evaluate",
        "Talk only to neighbours",
        edits={
            "Pipeline.forward": ("return y, caches", "self.group.all_gather_objects(y)\nreturn y, caches")
        },
    ),
    Mistake(
        "newest backward first",
        "executor",
        "oldest micro-batch first",
        edits={"Pipeline.drain": ("while self._owed:", "self._owed.reverse()\nwhile self._owed:")},
    ),
    Mistake(
        "schedule not restarted",
        "executor",
        "start afresh",
        edits={"Pipeline.drain": ("self._restart()", "self._next = FORWARD")},
    ),
    Mistake(
        "last gradient never sent",
        "executor",
        "a result unsent",
        edits={"Pipeline.drain": ("self._exchange(None)", "pass")},
    ),
    Mistake(
        "send, then receive",
        "deadlock",
        "each wait for a send to end",
        edits={
            "Pipeline.forward": (
                "if not context.training:",
                "self._exchange(None)\nif not context.training:",
            ),
            "Pipeline.backward": (
                "self._run_oldest_backward()",
                "self._run_oldest_backward()\nself._exchange(None)",
            ),
        },
        keeps="executor",
    ),
    Mistake(
        "finished passes kept",
        "memory",
        "keeps what is finished",
        edits={
            "Pipeline.backward": (
                "self._owed.append(owed)",
                "self._owed.append(owed)\nvars(self).setdefault('all', []).append(owed)",
            )
        },
    ),
    Mistake(
        "x not copied",
        "corners",
        "filled x anew",
        edits={"Pipeline.forward": ("x = x.copy()", "pass")},
    ),
]
