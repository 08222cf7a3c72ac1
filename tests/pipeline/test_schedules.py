"""The real schedules and links, in a simulator that is as strict as NCCL.

A send lasts until it is received. Transfers between two ranks in one group run in the order posted, whatever their
direction, with no tags. The first of them blocks the host until the peer comes. And the host may wait for its
whole device at any pass, as a kernel's first load does: then every transfer that it has posted must be able to finish.
"""

import threading
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from megalite.mpu.grid import Axis, Grid
from megalite.pipeline import link
from megalite.pipeline.runner import run_schedule
from megalite.pipeline.schedules import Turn, make_schedule, one_forward_one_backward


class Network:
    def __init__(self, ranks):
        self.queues, self.connected, self.running = defaultdict(deque), set(), ranks
        self.lock, self.local, self.waiting, self.jammed = threading.Lock(), threading.local(), [], False
        self.turn = threading.Lock()  # a rank runs until it must wait: threads that vie for the GIL are slow

    def post(self, sends, tensor, peer, group):
        me, transfer = self.local.rank, SimpleNamespace(sends=sends, tensor=tensor, done=threading.Event())
        transfer.wait = lambda: self.wait(transfer)
        with self.lock:
            mine, theirs = self.queues[group, me, peer], self.queues[group, peer, me]
            mine.append(transfer)
            while mine and theirs and mine[0].sends != theirs[0].sends:
                receive, send = sorted((mine.popleft(), theirs.popleft()), key=lambda one: one.sends)
                assert receive.tensor.shape == send.tensor.shape and receive.tensor.dtype == send.tensor.dtype
                receive.tensor.copy_(send.tensor), receive.done.set(), send.done.set()
        if not group.endswith("host") and (group, me, peer) not in self.connected:
            self.connected.add((group, me, peer))
            transfer.wait()
        if not group.endswith("host"):
            self.local.posted.append(transfer)
        return transfer

    def wait_for_the_device(self):
        while self.local.posted:
            self.local.posted.pop().wait()

    def wait(self, transfer):
        if not transfer.done.is_set():
            self.notice_a_jam(lambda: self.waiting.append(transfer))
            self.turn.release()
            transfer.done.wait()
            self.turn.acquire()
        assert not self.jammed, "deadlock"

    def notice_a_jam(self, change):
        with self.lock:
            change()
            self.waiting = [one for one in self.waiting if not one.done.is_set()]
            if self.waiting and len(self.waiting) == self.running:
                self.jammed = True
                for one in self.waiting:
                    one.done.set()


def simulate(monkeypatch, stages, chunks, count, schedule, synchronizes=False):
    """Each stage doubles its input. It gives the inputs' gradients, the outputs, and each rank's most live passes."""
    network, inputs = Network(stages), [torch.ones(1 + i % 3, requires_grad=True) for i in range(count)]
    monkeypatch.setattr(link.dist, "isend", lambda *arguments: network.post(True, *arguments))
    monkeypatch.setattr(link.dist, "irecv", lambda *arguments: network.post(False, *arguments))
    outputs, peaks, errors = {}, [0] * stages, []

    def rank(stage):
        network.local.rank, network.local.posted, live = stage, [], []
        axes = {
            name: Axis(tuple(range(stages)), stage, name, f"{name} host")
            for name in ("pipeline", "pipeline_back", "ends", "ends_back")
        }

        def forward(one, given):
            if synchronizes:
                network.wait_for_the_device()
            live.append(one)
            peaks[stage] = max(peaks[stage], len(live))
            output = 2 * (given[0] if given else inputs[one.micro_batch] * (1 + one.micro_batch))
            if (stage, one.chunk) == (stages - 1, chunks - 1):
                return (outputs.setdefault(one.micro_batch, output.sum()),)
            return output, torch.tensor([one.micro_batch])  # a second tensor, which takes no gradient

        def backward(_, results, gradients):
            if synchronizes:
                network.wait_for_the_device()
            live.pop()
            torch.autograd.backward(results, gradients)

        try:
            turns = schedule(stage)
            with network.turn, torch.set_grad_enabled(not all(one.forward for _, one in turns)):
                run_schedule(turns, link.Link(Grid(**axes), chunks), forward, backward)
        except BaseException as error:
            errors.append(error)
        network.notice_a_jam(lambda: setattr(network, "running", network.running - 1))

    threads = [threading.Thread(target=rank, args=(stage,), daemon=True) for stage in range(stages)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    if errors:
        raise errors[0]
    assert not any(network.queues.values())
    return [one.grad for one in inputs], outputs, peaks


@pytest.mark.parametrize("synchronizes", [False, True])
@pytest.mark.parametrize("chunks", [1, 2, 3])
@pytest.mark.parametrize("stages", [2, 3, 4, 7, 16])
def test_no_schedule_jams_and_each_gives_the_right_results(monkeypatch, stages, chunks, synchronizes):
    gain = 2.0 ** (stages * chunks)
    for count in sorted({0, 1, stages - 1, stages, stages + 1, 3 * stages}):
        schedule = partial(make_schedule, count, stages=stages, chunks=chunks)
        gradients, _, peaks = simulate(monkeypatch, stages, chunks, count, partial(schedule, train=True), synchronizes)
        assert [gradient.mean().item() for gradient in gradients] == [gain * (1 + i) for i in range(count)]
        assert max(peaks) <= (stages if chunks == 1 else (chunks + 1) * stages - 1)
        _, outputs, _ = simulate(monkeypatch, stages, chunks, count, partial(schedule, train=False), synchronizes)
        assert outputs == {i: gain * (1 + i) * (1 + i % 3) for i in range(count)}


def receiving_at_the_last_moment(stage):
    """4 stages, 2 chunks and 8 micro-batches, with each receive posted just before the pass that needs it."""
    passes = one_forward_one_backward(8, stage, 4, 2)
    ends = {(0, 0, True), (3, 1, False)}
    return [Turn(() if (stage, one.chunk, one.forward) in ends else (one,), one) for one in passes]


def test_the_simulator_finds_a_jam_that_only_a_wait_for_the_device_causes(monkeypatch):
    simulate(monkeypatch, 4, 2, 8, receiving_at_the_last_moment)
    with pytest.raises(AssertionError, match="deadlock"):
        simulate(monkeypatch, 4, 2, 8, receiving_at_the_last_moment, synchronizes=True)
