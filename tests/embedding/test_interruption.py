"""Ctrl-C is answered promptly. The target is 0.2 s; run with ``-rP`` to see the delays."""

import os
import signal
import socket
import threading
import time

import numpy as np
import pytest
from children import child, in_child, linux_only, normal

import robustcore as rc
from robustcore import rules

pytestmark = linux_only

TARGET = 0.2
#: The clock also counts the time that a busy machine gives to others. Each call takes far longer.
SLACK = 1.8
#: From here on the target is missed, as docs/embedding.md says: one sort, or freeing one matrix,
#: takes longer.
MANY_CLIENTS, DEAF_WITH_MANY_CLIENTS = 10_000, 1.0


def wide(n, d):
    """Updates that take no memory."""
    return np.broadcast_to(normal(n, 1), (n, d))


def round_of(rule, *pre):
    return lambda updates: rc.aggregate(updates, rule, pre=pre)


LONG_CALLS = {
    "mean": lambda: rc.mean(wide(10_000, 10**7)),
    "median": lambda: rc.median(wide(10_000, 10**7)),
    "distances of long updates": lambda: rc.squared_distances(wide(10, 10**12)),
    "distances of many updates": lambda: rc.krum(wide(3000, 10**7), f=1),
    "geometric median": lambda: rc.geometric_median(wide(10_000, 10**7)),
    "clipping": lambda: round_of(rules.Mean(), rules.Clipping(1.0))(wide(10_000, 10**7)),
    "many short passes": lambda: round_of(rules.CenteredClipping(1.0, None, 10**12))(wide(5, 2)),
    "many empty passes": lambda: round_of(rules.CenteredClipping(1.0, None, 10**12))(wide(5, 0)),
    "smea": lambda: round_of(rules.SMEA(1))(normal(460, 500)),
    "tempered_mean": lambda: round_of(rules.TemperedMean(900))(normal(6000, 50)),
    "caf": lambda: round_of(rules.CAF(900))(normal(2000, 50)),
}


def interrupt(name, threads, announce, rival):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rc.set_num_threads(threads)
    if rival:
        threading.Thread(target=LONG_CALLS["median"], daemon=True).start()
        time.sleep(0.1)
    announce.send(b"!")
    with pytest.raises(KeyboardInterrupt):
        LONG_CALLS[name]()
    answered = time.monotonic()
    if not rival:
        updates = normal(9, 100_000)
        assert (rc.median(updates) == np.median(updates, axis=0)).all()
    return answered


def delay_of_ctrl_c(name, threads, rival=False):
    ours, theirs = socket.socketpair()
    with ours, theirs, child(interrupt, name, threads, theirs, rival, patience=4) as (pid, result):
        ours.settimeout(30)
        ours.recv(1)
        time.sleep(0.11)
        sent = time.monotonic()
        os.kill(pid, signal.SIGINT)
        delay = result() - sent
    print(f"answered in {delay:.3f} s")
    return delay


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_long_call_and_the_next_one_works(name, threads):
    assert delay_of_ctrl_c(name, threads) < TARGET + SLACK


def test_ctrl_c_is_answered_while_another_threads_call_fills_the_pool():
    assert delay_of_ctrl_c("mean", threads=2, rival=True) < TARGET + SLACK


def status_of_an_interrupted_fork():
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    threading.Timer(TARGET + SLACK, os._exit, [1]).start()
    try:
        LONG_CALLS["median"]()
    finally:
        os._exit(0)


def test_signals_are_answered_in_the_child_of_a_plain_fork():
    assert in_child(status_of_an_interrupted_fork) == 0


def longest_deaf_spell(shape, rule, pre):
    """The most processor time between two runs of a signal handler, over a whole call.

    One signal only samples one phase of a call. The pool's threads look for a request to stop at
    the same places as a lone thread does, so this covers them too.
    """
    rc.set_num_threads(1)
    updates = normal(*shape)
    heard = [time.thread_time()]
    signal.signal(signal.SIGALRM, lambda *_: heard.append(time.thread_time()))
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    rc.aggregate(updates, rule, pre=pre)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return np.diff([*heard, time.thread_time()]).max()


def case(n, d, rule, *pre):
    marks = [pytest.mark.huge] if n >= MANY_CLIENTS else []
    return pytest.param((n, d), rule, pre, marks=marks, id=f"{(*pre, rule)[0].name}-{n}")


@pytest.mark.parametrize(
    ("shape", "rule", "pre"),
    [
        case(10**6, 4, rules.Median()),
        case(10**6, 4, rules.GeometricMedian(max_iter=2)),
        case(10**6, 4, rules.Aksel(1000)),
        case(10**6, 4, rules.Median(), rules.ARC(400_000)),
        case(10**6, 4, rules.Median(), rules.Bucketing(2)),
        case(3000, 8, rules.Bulyan(700)),
        case(3000, 8, rules.MDA(32)),
        case(3000, 8, rules.Median(), rules.NNM(700)),
        case(20_000, 8, rules.Bulyan(4000)),
        case(20_000, 8, rules.Medoid()),
        case(20_000, 8, rules.CAF(1)),
        case(10_000, 8, rules.Median(), rules.NNM(2000)),
    ],
)
def test_no_phase_of_a_call_is_deaf_to_signals(shape, rule, pre):
    spell = in_child(longest_deaf_spell, shape, rule, pre, patience=300)
    print(f"deaf for {spell:.3f} s")
    # Processor time hardly grows with the load, but it does on a slower machine.
    assert spell < 1.5 * (TARGET if shape[0] < MANY_CLIENTS else DEAF_WITH_MANY_CLIENTS)
