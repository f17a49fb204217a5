"""A right solution as a student might write it, and typical mistakes that the tests must name."""

from minitrain.course.checking import Mistake

PLAIN = {
    "all_to_all": """
received = [None] * link.size
received[link.rank] = pieces[link.rank].copy()
for distance in range(1, link.size):
    to, source, length = (link.rank + distance) % link.size, (link.rank - distance) % link.size, np.zeros(1, int)
    with as_bookkeeping(link, guard):
        link.exchange([(np.array([len(pieces[to])]), to)], [(length, source)])
    received[source] = np.empty((length[0], *pieces[0].shape[1:]), pieces[0].dtype)
    link.exchange([(pieces[to], to)], [(received[source], source)])
return received
""",
    "ExpertParallel.forward": """
theirs = self.group.all_to_all(x[1]).reshape(self.group.size, -1)
cuts = np.cumsum(x[1].reshape(self.group.size, -1).sum(1))[:-1]
done = [self.own.forward(pair, context) for pair in zip(self.to_experts(np.split(x[0], cuts)), theirs)]
return self.to_sources([y for y, _ in done]), (cuts, [cache for _, cache in done])
""",
    "ExpertParallel.backward": """
return self.to_sources(list(map(self.own.backward, self.to_experts(np.split(dy, cache[0])), cache[1])))
""",
}

MISTAKES = [
    Mistake(
        "ties go to the higher expert",
        "route",
        "lower number must win",
        edits={"route": ('(-p, axis=-1, kind="stable")', '(p, axis=-1, kind="stable")[..., ::-1]')},
    ),
    Mistake(
        "sorted twice",
        "dispatch",
        "applied again",
        edits={"combine": ("_unsorted(results, order)", "results[order]")},
    ),
    Mistake(
        "shares of the tokens",
        "balance",
        "not of the T·k choices",
        edits={"balance_slope": ("(load / choices)", "(load * active / choices)")},
    ),
    Mistake(
        "dx without the router",
        "backward",
        "lacks the router's share",
        edits={"MixtureOfExperts.backward": ("dx + self.router", "dx + 0 * self.router")},
    ),
    Mistake(
        "the balance term ignores the loss scale",
        "backward",
        "`term.gradient` is left out",
        edits={"MixtureOfExperts.backward": ("term.gradient * slope", "slope")},
    ),
    Mistake(
        "the own piece is not copied",
        "exchange",
        "must be a copy",
        edits={"all_to_all": ("received[link.rank][...] = own", "received[link.rank] = own")},
    ),
    Mistake(
        "its own counts for the sources' rows",
        "parallel",
        "those that the source has",
        edits={"ExpertParallel.forward": ("self.group.all_to_all(counts)", "counts")},
    ),
    Mistake(
        "everyone gets all the counts",
        "traffic",
        "ranks that do not need them",
        edits={
            "ExpertParallel.forward": (
                "self.group.all_to_all(counts)",
                "self.group.all_gather(counts[None])[:, self.group.rank]",
            )
        },
    ),
    Mistake(
        "no tokens, no slope",
        "corners",
        "divides by zero",
        edits={"balance_slope": ("max(int(load.sum()), 1)", "load.sum()")},
    ),
]
