"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "Background.__init__": """
self.rank, self.comm, self.pool = comm.rank, comm, ThreadPoolExecutor(1)
self.jobs, self.order, self.early = [], [], {}

def start(function, *arguments, **named):
    rules = np.geterr()

    def job():
        with np.errstate(**rules):
            return function(*arguments, **named)

    return self.pool.submit(job)

def later(*arguments, **named):
    self.finish(1)
    self.jobs.append(start(*arguments, **named))

self.start, self.later = start, later
""",
    "Background.all_reduce": "self.later(self.comm.all_reduce, x, out=out)",
    "Background.reduce_scatter": "self.later(self.comm.reduce_scatter, x, out=out, accumulate=accumulate)",
    "Background.finish": "while len(self.jobs) > leave:\n    self.jobs.pop(0).result()",
    "Background.announce": "self.order = [unit.parameters for unit in units]",
    "Background.all_gather": """
if out is not None:
    self.later(self.comm.all_gather, shard, out=out)
    return out
if not self.order or self.order[0] is not shard:
    raise RuntimeError("not announced")
for wanted in self.order[:2]:
    if id(wanted) not in self.early:
        self.early[id(wanted)] = self.start(self.comm.all_gather, wanted)
del self.order[0]
return self.early.pop(id(shard)).result()
""",
    "OverlappedModel.backward": """
from minitrain.parallel.sharded_model import with_inner
self._background.announce(sum(map(with_inner, self.units[::-1]), []))
dx = super().backward(dy, caches, last=last)
self._background.finish()
return dx
""",
    "group_links": """
groups = [[]]
for link in links:
    held = parameters_of(groups[-1])
    both = parameters_of([*groups[-1], link])
    alone = any(other.layer.is_unit and other.parameters for other in [*groups[-1], link])
    full = len(both) > len(held) and sum(p.size for p in both) > bucket_elements
    if link.parameters and held and (alone or full):
        groups.append([])
    groups[-1].append(link)
return groups
""",
}


def mistake(name, task, says, function, right, wrong):
    return Mistake(name, task, says, PLAIN, {function: (right, wrong)})


START, GATHER, BACKWARD = "Background.__init__", "Background.all_gather", "OverlappedModel.backward"

MISTAKES = [
    mistake(
        "bucket never full",
        "buckets",
        "exactly as large",
        "group_links",
        "> bucket_elements",
        ">= bucket_elements",
    ),
    mistake(
        "two workers",
        "defer",
        "more than one thread",
        START,
        "ThreadPoolExecutor(1)",
        "ThreadPoolExecutor(2)",
    ),
    mistake("no limit", "defer", "pile up", START, "self.finish(1)", "pass"),
    mistake("error lost", "defer", "the error was lost", "Background.finish", ".result()", ".exception()"),
    mistake("no prefetch", "prefetch", "nothing is prefetched", GATHER, "[:2]", "[:1]"),
    mistake("everything prefetched", "prefetch", "costs memory", GATHER, "[:2]", ""),
    mistake("backward in forward's order", "passes", "not announced in the order", BACKWARD, "[::-1]", ""),
    mistake(
        "gradient in flight",
        "passes",
        "backward leaves collectives in flight",
        BACKWARD,
        "self._background.finish()",
        "pass",
    ),
    mistake(
        "tied units reversed",
        "corners",
        "not forward reversed",
        BACKWARD,
        "sum(map(with_inner, self.units[::-1]), [])",
        "self.all_units[::-1]",
    ),
    Mistake(
        "network never busy",
        "timeline",
        "the one before it has ended",
        {"predict": "return max(sum(backwards[: i + 1]) + r for i, r in enumerate(reductions))"},
    ),
    mistake(
        "finished futures pruned",
        "defer",
        "because it was done",
        START,
        "self.finish(1)",
        "self.jobs = [job for job in self.jobs if not job.done()]\nself.finish(1)",
    ),
    mistake(
        "gather with out blocks",
        "prefetch",
        "nobody reads `out` yet",
        GATHER,
        "return out",
        "self.finish()\nreturn out",
    ),
    Mistake(
        "order checked by shape",
        "prefetch",
        "only by shape",
        edits={
            GATHER: ("self._upcoming.popleft() is not shard", "self._upcoming.popleft().shape != shard.shape")
        },
    ),
]
