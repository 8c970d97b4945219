"""A signal handler may run at any line, raise anything and use tensors. Each op that returned happens once."""

import contextlib
import itertools
import signal
import sys

import pytest
import torch

import eager_iree
from eager_iree import options, synchronize, unwrap, wrap
from tests.support import ROOT

PACKAGE = str(ROOT / "eager_iree")


class Stop(BaseException):
    pass


@contextlib.contextmanager
def signal_at_line(number, handler):
    """Sends a real signal before that line of the package. The list that it gives is then not empty."""
    lines, sent = itertools.count(), []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == number:
            sent.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGUSR1)
        return trace

    before = signal.signal(signal.SIGUSR1, handler)
    sys.settrace(trace)
    try:
        yield sent
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, before)


def paths(x, table, done):
    """Each step that writes adds one to `x`."""
    x.add_(1)
    done.append("a number")
    x.add_(torch.ones(4))
    done.append("a plain operand")
    kept = x[1:] * 2
    x.add_(table[table.long()])
    done.append("a guard")
    assert kept.tolist() == [4, 4, 4]
    torch._foreach_add_([x], 1)
    done.append("a composite")
    wrap(torch.ones(3)).data_ptr()
    synchronize()


@pytest.mark.parametrize("raises", [True, False], ids=["raising", "returning"])
def test_a_handler_at_every_line(fuse, raises):
    table, other, calls = wrap(torch.ones(4)), wrap(torch.zeros(4)), []

    def handler(*_):
        calls.append(other.add_(1).tolist())
        if raises:
            raise Stop

    paths(wrap(torch.zeros(4)), table, [])
    assert other.add_(0).tolist() == [0] * 4
    for number in itertools.count():
        x, done, stopped = wrap(torch.zeros(4)), [], False
        with signal_at_line(number, handler) as sent:
            try:
                paths(x, table, done)
            except Stop:
                stopped = True
        if not sent:
            break
        assert stopped == raises and calls[-1] == [number + 1] * 4, sent
        fresh = [wrap(torch.full((4,), 100.0)) for _ in range(3)]
        (count,) = set(x.tolist())
        assert count in ((len(done), len(done) + 1) if raises else (4,)), sent
        assert unwrap(table).tolist() == [1] * 4 and all(y.tolist() == [100] * 4 for y in fresh), sent
        assert torch.ones(1, requires_grad=True).mul(2).requires_grad, sent
    assert number > 100


def test_a_handler_may_raise_and_read_while_a_compile_is_awaited(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGER_IREE_CACHE_DIR", str(tmp_path))
    x, seen = wrap(torch.zeros(4), eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")), []

    def handler(*_):
        seen.append(x.tolist())
        raise Stop

    before = signal.signal(signal.SIGALRM, handler)
    try:
        with options(fuse=True), pytest.raises(Stop):
            x.add_(1)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            x.tolist()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert seen == [[1] * 4] and x.tolist() == [1] * 4


def test_the_programs_handlers_stay_installed():
    before = signal.getsignal(signal.SIGINT)
    (wrap(torch.ones(2)) + 1).tolist()
    assert signal.getsignal(signal.SIGINT) is before
