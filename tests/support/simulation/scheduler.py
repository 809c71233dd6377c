"""One seeded event queue, and the machines, processes and threads that take turns on it.

A thread is a greenlet. It runs until it waits, and no time passes meanwhile.
"""

import heapq
import itertools
import math
import random
from contextlib import ExitStack

import greenlet

EPOCH = 1_800_000_000.0
_UPTIME = 1000.0
_WAKE_UP = 2e-4  # a thread takes up to this long to wake, so that their order differs from seed to seed
_SHORTEST_POLL = 0.005


class Machine:
    """Its link is in bytes a second, and `latency` is its share of the one-way delay."""

    def __init__(self, world, name, *, batch_time=0.05, up=1e9, down=1e9, latency=1e-4, public=True):
        self.world, self.name = world, name
        self.batch_time = batch_time
        self.up, self.down, self.latency, self.public = up, down, latency, public
        self.up_free_at = self.down_free_at = 0.0
        self.online = True
        self.disk_full = False
        self.clock_error = 0.0
        self.asleep_since = None
        self._slept = 0.0
        self._parked = []

    def monotonic(self):
        """As on Linux, it stands still while the machine sleeps."""
        return _UPTIME - self._slept + (self.world.now if self.asleep_since is None else self.asleep_since)

    def sleep(self):
        self.asleep_since = self.world.now

    def wake(self):
        self._slept += self.world.now - self.asleep_since
        self.asleep_since = None
        parked, self._parked = self._parked, []
        for process, due, action in parked:
            self.world.schedule(process, due - self.monotonic(), action)


class Process:
    """Killing it drops all its events, so that none of its `finally` clauses runs."""

    def __init__(self, machine, name, parent=None):
        self.machine, self.name = machine, name
        self.alive = True
        self.dies_at_flush = math.inf
        self.local = {}
        self.held = ExitStack()
        """What the operating system would release."""
        if parent is not None:
            parent.held.callback(self.kill)

    def kill(self):
        if self.alive:
            self.alive = False
            self.held.close()


class World:
    """The thread that makes it becomes its first one.

    With `slack`, a timer of a few milliseconds or more waits at least that long, as an operating system may have it.
    That spares most of the idle polling.
    """

    def __init__(self, seed, slack=0.0):
        self.now = 0.0
        self.slack = slack
        self.events = 0
        self.rng = random.Random(seed)
        self.errors = []
        """Exceptions that ended a thread or a callback."""
        self.process = self.first_process = Process(Machine(self, "here"), "test")
        self._queue = []
        self._numbers = itertools.count()
        self._main = greenlet.getcurrent()
        self._hub = greenlet.greenlet(self._run)
        self._threads = {}
        self._is_over = False

    def schedule(self, process, delay, action):
        if process.alive:
            delay = max(0.0, delay)
            due = process.machine.monotonic() + delay
            heapq.heappush(self._queue, (self.now + delay, next(self._numbers), process, due, action))

    def stretched(self, timeout):
        return self.slack if _SHORTEST_POLL < timeout < self.slack else timeout

    def spawn(self, process, function):
        def run():
            try:
                function()
            except greenlet.GreenletExit:
                pass
            except BaseException as error:
                if not self._is_over:
                    self.errors.append(error)
            finally:
                del self._threads[thread]

        thread = greenlet.greenlet(run, parent=self._hub)
        self._threads[thread] = process
        self.schedule(process, self.rng.random() * _WAKE_UP, thread.switch)

    def wait(self, waiters, timeout=None):
        """Until `wake(waiters)`, and then it returns True, or until the timeout."""

        def resume(is_woken=False):
            if waiter in waiters or is_woken:
                waiters.pop(waiter, None)
                thread.switch(is_woken)

        if self._is_over:
            raise greenlet.GreenletExit
        thread, waiter = greenlet.getcurrent(), object()
        waiters[waiter] = self.process, resume
        if timeout is not None and timeout < math.inf:
            self.schedule(self.process, timeout + self.rng.random() * _WAKE_UP, resume)
        return self._hub.switch()

    def wake(self, waiters):
        for process, resume in waiters.values():
            self.schedule(process, self.rng.random() * _WAKE_UP, lambda resume=resume: resume(True))
        waiters.clear()

    def pass_time(self, seconds):
        self.wait({}, seconds)

    def close(self):
        """Unwind the threads that are left, so that their memory is freed."""
        self._is_over = True
        for thread, process in list(self._threads.items()):
            self.process = process
            process.kill()
            thread.parent = self._main
            thread.throw()
        self.first_process.kill()
        self._queue.clear()
        self._hub.throw()

    def _run(self):
        while self._queue:
            self.now, _, process, due, action = heapq.heappop(self._queue)
            machine = process.machine
            if not process.alive:
                continue
            if machine.asleep_since is not None:
                machine._parked.append((process, due, action))
            elif (left := due - machine.monotonic()) > 1e-6:  # the machine has slept meanwhile
                self.schedule(process, left, action)
            else:
                self.process = process
                self.events += 1
                action()
        self.process = self.first_process
        raise RuntimeError("Every thread waits, and no timer is left.")
