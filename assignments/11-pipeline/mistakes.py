"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

START = "self.group.start_send(Message(message.array, (to, message.note)), self.stage_ranks[to.stage])"

PLAIN = {
    "zero_bubble_h1": """
schedule = one_forward_one_backward(ranks, micro_batches)
for rank, own in enumerate(schedule):
    for k in range(micro_batches):
        after = Instruction("B", k + rank, rank)
        own.insert(own.index(after) + 1 if after in own else len(own), Instruction("W", k, rank))
return schedule
""",
    "Pipeline.run": """
held = {}
for place, (kind, k, s) in enumerate(instructions):
    last = all(later.stage != s for later in instructions[place + 1 :])
    if kind == "F":
        y, caches = self._forward(k, s, *inputs[k])
        held[k, s] = [loss_gradient(k, y) if s == self.last_stage else None, caches]
        self.most_in_flight = max(self.most_in_flight, len(held) / len(self.stages))
    elif kind == "W":
        self.stages[s].backward(*held.pop((k, s)), last=last)
    else:
        with around_backward(k):
            if s != self.last_stage:
                held[k, s][0] = self._receive(Instruction("B", k, s), s + 1).array
            self._backward(k, s, held[k, s][0], held[k, s][1][:], last)
        if not self.has_weight_passes:
            del held[k, s]
    y = None
self.group.finish_sends()
""",
}

MISTAKES = [
    Mistake(
        "one forward pass too many",
        "schedules",
        "holds more activations than it must",
        edits={"one_forward_one_backward": ("ranks - 1 - r", "ranks - r")},
    ),
    Mistake(
        "a rank does two things at once",
        "bubble",
        "two passes at once",
        edits={"end_times": ("max([free[rank], ", "max([0, ")},
    ),
    Mistake(
        "every W at the end",
        "zero",
        "put off too far",
        edits={"zero_bubble_h1": ("micro_batch >= rank", "micro_batch >= micro_batches")},
    ),
    Mistake(
        "every W straight after its B",
        "zero",
        "run so early",
        edits={"zero_bubble_h1": ("micro_batch >= rank", "micro_batch >= 0")},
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
        "a billion for infinity",
        "balance",
        "stands for infinity",
        edits={"balanced_starts": ("np.inf", "10**9")},
    ),
    Mistake(
        "the next message is taken to be the right one",
        "messages",
        "another pass's message",
        edits={"Pipeline._receive": ("self._inbox[to] =", "self._inbox[instruction] =")},
    ),
    Mistake(
        "B uses up the caches of W",
        "executor",
        "must get a copy",
        edits={"Pipeline.run": ("list(caches[key])", "caches[key]")},
    ),
    Mistake(
        "results wait in an outbox",
        "waiting",
        "wait in an outbox",
        edits={
            "Pipeline._send": (START, f"vars(self).setdefault('outbox', []).append(lambda: {START})"),
            "Pipeline._receive": (
                "while instruction not in",
                "[send() for send in vars(self).pop('outbox', [])]\nwhile instruction not in",
            ),
            "Pipeline.run": (
                "self.group.finish_sends()",
                "[send() for send in vars(self).pop('outbox', [])]\nself.group.finish_sends()",
            ),
        },
        keeps="executor",
    ),
    Mistake(
        "every send is waited for",
        "waiting",
        "waits for a send to end",
        edits={"Pipeline._send": (START, f"{START}\nself.group.finish_sends()")},
    ),
    Mistake(
        "finished passes kept",
        "memory",
        "keeps what is finished",
        edits={"Pipeline.run": ("dys.pop(key)", "dys[key]")},
    ),
    Mistake(
        "notes dropped",
        "corners",
        "note arrives as it was given",
        edits={"Pipeline._send": ("(to, message.note)", "(to, {})")},
    ),
]
