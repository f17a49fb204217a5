"""`minitrain plan`: the memory, traffic and time of a run, worked out before it starts."""
