"""The exam's keys agree with real ranks, and with the pipeline's own instructions, at a laptop's sizes."""

import gc
from functools import cache

import numpy as np
import pytest

from minitrain import Engine, launch, nn
from minitrain.course.exam import questions
from minitrain.models import gpt
from minitrain.parallel.schedules import SCHEDULES, most_held, waits_for
from minitrain.parallel.vocabulary import split_cross_entropy


@pytest.mark.slow
def test_memory_and_traffic_are_those_of_real_runs():
    def zero_step(comm, stage, precision, rounds, widths):
        gc.collect()
        model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in widths))
        engine = Engine(model, stage=stage, precision=precision, comm=comm, bucket_size=0)
        comm.meter.reset_peak()
        before = comm.bytes_sent
        for _ in range(rounds):
            y, kept = engine.forward(np.random.default_rng(comm.rank).normal(size=(2, widths[0][0])))
            engine.backward(y, kept)
        peak = comm.meter.peak
        engine.update(lr=0.01)
        state = sum(comm.meter.live[kind] for kind in ("parameters", "gradients", "optimizer"))
        return state / 1e9, peak / 1e9, (comm.bytes_sent - before) / 1e9

    def measure(comm):
        pairs, ranks = [], comm.size
        for number, stage in enumerate(["ddp", "zero1", "zero2", "zero3"]):
            for precision, rounds in ("bf16", 1), ("fp32", 2), ("fp32", 5):
                state, _, sent = zero_step(comm, stage, precision, rounds, [(60, 60)] * 3)
                pairs.append((questions.model_state(10_800, ranks, number, precision == "bf16"), state))
                if precision == "fp32":
                    pairs.append((questions.zero_traffic(10_800, ranks, number, rounds, 2), sent))
        peak = zero_step(comm, "zero3", "fp32", 2, [(60, 60)] * 5 + [(60, 300)])[1]
        pairs.append((questions.zero3_peak(5, 3600, 18_000, ranks), peak))

        model, tokens = gpt(9, layers=2, heads=3, width=24, context=7), np.zeros((5, 7), int)
        engine = Engine(model, stage="ddp", comm=comm, tp_size=ranks, split_logits=True)
        group, start = engine.mesh.tensor, engine.mesh.tensor.bytes_sent
        logits, kept = engine.forward(tokens)
        in_forward = group.bytes_sent - start
        dlogits = split_cross_entropy(logits, tokens)[1]
        start = group.bytes_sent
        engine.backward(dlogits, kept)
        pairs.append(
            (questions.tensor_traffic(2, 24, 5, 7, ranks), (in_forward + group.bytes_sent - start) / 1e9)
        )

        comm.collectives, hops = "ring", []
        ring = comm.split(0)
        send_receive = ring._link.send_receive
        ring._link.send_receive = lambda piece, *rest: hops.append(piece.nbytes) or send_receive(piece, *rest)
        ring.all_reduce(np.ones(30_000, np.float32))
        pairs.append((questions.ring_time(0.12, ranks, 7, 10), sum(7 + size / 10e3 for size in hops)))
        return [(question.text, question.key, measured) for question, measured in pairs]

    for found in launch(measure, 3):
        assert len(found) == 23
        for text, key, measured in found:
            assert key == pytest.approx(measured, rel=1e-9, abs=0), text


def step_time(name, stages, micro_batches, forward, backward):
    """When the last pass ends, if each starts as soon as its rank is free and its input is there."""
    schedule = SCHEDULES[name](stages, micro_batches, 1)
    before = {later: earlier for own in schedule for earlier, later in zip([None, *own], own, strict=False)}

    @cache
    def end(one):
        if one is None:
            return 0
        return max(end(before[one]), end(waits_for(one, stages))) + (forward if one.kind == "F" else backward)

    return max(end(one) for passes in zip(*schedule, strict=True) for one in passes)


@pytest.mark.parametrize(("stages", "micro_batches"), [(3, 12), (6, 5), (12, 13), (16, 5)])
def test_times_and_activations_are_those_of_the_schedule(stages, micro_batches):
    assert questions.pipeline_time(stages, micro_batches, 11, 37).key == step_time(
        "1f1b", stages, micro_batches, 11, 37
    )
    for stage, own in enumerate(SCHEDULES["1f1b"](stages, micro_batches, 1)):
        assert questions.pipeline_activations(stages, micro_batches, stage, 7).key == 7 * most_held(own)


@pytest.mark.parametrize(("stages", "percent"), [(4, 25), (5, 20), (7, 13)])
def test_one_micro_batch_fewer_idles_too_long(stages, percent):
    fewest = questions.fewest_micro_batches(stages, percent).key
    for count in fewest, fewest - 1:
        time = step_time("gpipe", stages, count, 1, 2)
        assert (100 * (time - 3 * count) <= percent * time) == (count == fewest)
