# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Simulated streams expose a missing wait, in a forward pass and in a graph.

Each program runs twice: with its side stream late, and then with it early.
"""

import ctypes
import threading

import pytest
import torch

from tools.check.rehearsal import deferred, graphs, kernels, recorder, streams
from tools.check.rehearsal.deferred import defer_launches
from tools.check.rehearsal.graphs import CaptureError, Graph, capture
from tools.check.rehearsal.streams import Event, Stream, get_current_stream


def run_deferred(program):
    side, results = Stream(), []
    for _ in range(2):
        buffers = torch.zeros(3, 4)
        with defer_launches():
            program(get_current_stream(), side, *buffers)
        results.append(buffers[-1, 0].item())
    return results


def run_in_graph(program):
    side, buffers, results = Stream(), torch.zeros(3, 4), []
    with capture(graph := Graph()):
        side.wait_stream(main := get_current_stream())
        program(main, side, *buffers)
        main.wait_stream(side)
    for _ in range(2):
        buffers.zero_()
        graph.replay()
        results.append(buffers[-1, 0].item())
    return results


def read_result_of_side_stream(waits):
    def program(main, side, x, y, out):
        with side:
            x.fill_(1)
        if waits:
            main.wait_stream(side)
        out.copy_(x)

    return program


def read_input_on_side_stream(waits):
    def program(main, side, x, y, out):
        x.fill_(1)
        if waits:
            side.wait_stream(main)
        with side:
            out.copy_(x)

    return program


def overwrite_input_of_side_stream(waits):
    def program(main, side, x, y, out):
        x.fill_(1)
        side.wait_stream(main)
        with side:
            out.copy_(x)
        if waits:
            main.wait_stream(side)
        x.fill_(2)

    return program


def overwrite_input_on_side_stream(waits):
    def program(main, side, x, y, out):
        with side:
            x.fill_(1)
        main.wait_stream(side)
        out.copy_(x)
        if waits:
            side.wait_stream(main)
        with side:
            x.fill_(2)

    return program


def free_input_of_side_stream(waits, records_stream=False):
    def program(main, side, x, y, out):
        temporary = x + 1
        side.wait_stream(main)
        with side:
            out.copy_(temporary)
        if records_stream:
            streams.record_stream(temporary, side)
        del temporary
        if waits:
            main.wait_stream(side)
        y.copy_(x + 2)

    return program


def free_result_of_side_stream(waits):
    def program(main, side, x, y, out):
        with side:
            temporary = x + 1
        main.wait_stream(side)
        out.copy_(temporary)
        del temporary
        if waits:
            side.wait_stream(main)
        with side:
            y.copy_(x + 2)

    return program


def wait_for_event(waits):
    """Without `waits`, the event is recorded too soon. Recording again is too late."""

    def program(main, side, x, y, out):
        event = side.record_event()
        with side:
            x.fill_(1)
            if waits:
                event.record()
        main.wait_event(event)
        event.record(side)
        out.copy_(x)

    return program


PROGRAMS = [
    read_result_of_side_stream,
    read_input_on_side_stream,
    overwrite_input_of_side_stream,
    overwrite_input_on_side_stream,
    free_input_of_side_stream,
    free_result_of_side_stream,
    wait_for_event,
]
each_mode = pytest.mark.parametrize("run", [run_deferred, run_in_graph])


@each_mode
@pytest.mark.parametrize("make_program", PROGRAMS)
def test_program_with_its_wait_is_correct_in_both_orders(run, make_program):
    assert run(make_program(waits=True)) == [1, 1]


@each_mode
@pytest.mark.parametrize("make_program", PROGRAMS)
def test_program_without_its_wait_is_wrong_in_one_order(run, make_program):
    assert run(make_program(waits=False)).count(1) == 1


@each_mode
def test_record_stream_prevents_reuse(run):
    assert run(free_input_of_side_stream(waits=False, records_stream=True)) == [1, 1]


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.repeat_interleave(torch.ones(4, dtype=torch.long)),
        lambda x: get_current_stream().synchronize(),
        lambda x: get_current_stream().record_event().query(),
    ],
)
def test_host_wait_runs_only_the_current_stream(wait):
    x, completed = torch.ones(4), []
    with defer_launches():
        streams.launch(lambda: completed.append("side"), Stream())
        streams.launch(lambda: completed.append("main"))
        assert not completed
        wait(x)
        assert completed == ["main"]
        streams.synchronize_device()
        assert completed == ["main", "side"]


def test_launch_outside_a_queue_runs_immediately():
    completed = []
    streams.launch(lambda: completed.append(True), Stream())
    assert completed


def test_replay_is_ordered_with_the_launches_of_its_stream():
    x = torch.zeros(4)
    with capture(graph := Graph()):
        x *= 2
    with defer_launches():
        x += 1
        graph.replay()
        x += 1
    assert x.tolist() == [3] * 4


def test_joined_thread_shares_the_queue_and_other_threads_do_not():
    joined, other = torch.zeros(4), torch.zeros(4)

    def add_in_queue():
        with recorder.join_recording():
            joined.add_(1)

    with defer_launches():
        joined.fill_(1), other.fill_(1)
        for target in (add_in_queue, lambda: other.add_(1)):
            (thread := threading.Thread(target=target)).start()
            thread.join()
    assert (joined[0], other[0]) == (2, 1)


def test_parameter_struct_is_copied_at_launch():
    class Params(ctypes.Structure):
        _fields_ = [("size", ctypes.c_int)]

    params, sizes = Params(1), []
    with defer_launches():
        kernels._launch(lambda p: sizes.append(p._obj.size), ctypes.byref(params))
        params.size = 2
    assert sizes == [1]


def test_freed_memory_beyond_the_limit_runs_pending_launches(monkeypatch):
    monkeypatch.setattr(deferred, "_MAX_RETAINED_BYTES", 100)
    completed = []
    with defer_launches():
        streams.launch(lambda: completed.append(True))
        torch.empty(100)
        assert not completed
        torch.empty(100)
        assert completed


def test_failed_launch_raises_with_its_call_site():
    with pytest.raises(ZeroDivisionError, match="was issued at"), defer_launches():
        streams.launch(lambda: 1 / 0)


def test_capture_rejects_an_unjoined_stream():
    x, side = torch.zeros(4), Stream()
    with pytest.raises(CaptureError, match="capture ended before"), capture(Graph()):
        side.wait_stream(get_current_stream())
        with side:
            assert graphs.is_capturing()
            x.fill_(1)


def test_capture_rejects_a_launch_on_another_stream():
    x = torch.zeros(4)
    with (
        pytest.raises(CaptureError, match="out of the graph"),
        capture(Graph()),
        Stream(),
    ):
        assert not graphs.is_capturing()
        x.fill_(1)


def test_capture_rejects_waiting_for_an_earlier_event():
    (event := Event()).record()
    with pytest.raises(CaptureError, match="outside the capture"), capture(Graph()):
        event.wait()


@pytest.mark.parametrize("wait", [streams.synchronize_device, Event().query])
def test_capture_rejects_a_host_wait(wait):
    with pytest.raises(CaptureError, match="waiting for"), capture(Graph()):
        wait()
