"""The real schedules and links, in a simulator that is as strict as NCCL.

A send lasts until it is received. Transfers between two ranks in one group run in the order posted, whatever their
direction, with no tags. The first of them blocks the host until the peer comes.
"""

import threading
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch

from megalite.mpu.grid import Axis, Grid
from megalite.pipeline import link
from megalite.pipeline.schedules import forward_only, one_forward_one_backward, run_schedule


class Network:
    def __init__(self, ranks):
        self.queues, self.connected, self.running = defaultdict(deque), set(), ranks
        self.lock, self.local, self.waiting, self.jammed = threading.Lock(), threading.local(), [], False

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
        return transfer

    def wait(self, transfer):
        self.notice_a_jam(lambda: self.waiting.append(transfer))
        transfer.done.wait()
        assert not self.jammed, "deadlock"

    def notice_a_jam(self, change):
        with self.lock:
            change()
            self.waiting = [one for one in self.waiting if not one.done.is_set()]
            if self.waiting and len(self.waiting) == self.running:
                self.jammed = True
                for one in self.waiting:
                    one.done.set()


def simulate(monkeypatch, stages, chunks, count, schedule):
    """Each stage doubles its input. It gives the inputs' gradients, the outputs, and each rank's most live passes."""
    network, inputs = Network(stages), [torch.ones(1 + i % 3, requires_grad=True) for i in range(count)]
    monkeypatch.setattr(link.dist, "isend", lambda *arguments: network.post(True, *arguments))
    monkeypatch.setattr(link.dist, "irecv", lambda *arguments: network.post(False, *arguments))
    outputs, peaks, errors = {}, [0] * stages, []

    def rank(stage):
        network.local.rank, live = stage, []
        axes = {
            name: Axis(tuple(range(stages)), stage, name, f"{name} host")
            for name in ("pipeline", "pipeline_back", "ends", "ends_back")
        }

        def forward(one, given):
            live.append(one)
            peaks[stage], output = (
                max(peaks[stage], len(live)),
                2 * (inputs[one.micro_batch] * (1 + one.micro_batch) if given is None else given),
            )
            return (
                outputs.setdefault(one.micro_batch, output.sum())
                if (stage, one.chunk) == (stages - 1, chunks - 1)
                else output
            )

        try:
            passes = schedule(stage)
            with torch.set_grad_enabled(not all(one.forward for one in passes)):
                run_schedule(
                    passes, link.Link(Grid(**axes), chunks), forward, lambda _, y, grad: (live.pop(), y.backward(grad))
                )
        except BaseException as error:
            errors.append(error)
        network.notice_a_jam(lambda: setattr(network, "running", network.running - 1))

    threads = [threading.Thread(target=rank, args=(stage,), daemon=True) for stage in range(stages)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    if errors:
        raise errors[0]
    assert not any(network.queues.values())
    return [one.grad for one in inputs], outputs, peaks


@pytest.mark.parametrize("chunks", [1, 2, 3])
@pytest.mark.parametrize("stages", [2, 3, 4, 7, 16])
def test_no_schedule_jams_and_each_gives_the_right_results(monkeypatch, stages, chunks):
    gain = 2.0 ** (stages * chunks)
    for count in sorted({0, 1, stages - 1, stages, stages + 1, 3 * stages}):
        train = lambda stage: one_forward_one_backward(count, stage, stages, chunks)  # noqa: B023, E731
        gradients, _, peaks = simulate(monkeypatch, stages, chunks, count, train)
        assert [gradient.mean().item() for gradient in gradients] == [gain * (1 + i) for i in range(count)]
        assert max(peaks) <= (stages if chunks == 1 else (chunks + 1) * stages - 1)
        _, outputs, _ = simulate(monkeypatch, stages, chunks, count, lambda _: forward_only(count, stages, chunks))  # noqa: B023
        assert outputs == {i: gain * (1 + i) * (1 + i % 3) for i in range(count)}


def test_the_simulator_finds_a_jam(monkeypatch):
    with pytest.raises(AssertionError, match="deadlock"):  # the second stage runs further ahead than the first
        simulate(monkeypatch, 2, 1, 4, lambda stage: one_forward_one_backward(4, 1 - stage, 2))
