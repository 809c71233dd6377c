"""Stand-ins for the standard library's clocks, threads and random numbers."""

import asyncio
import itertools
import queue
import random
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

import greenlet

from support.simulation.scheduler import EPOCH


def _like(module, **replaced):
    return SimpleNamespace(**vars(module) | replaced)


def simulated_time(world):
    def wall_clock():
        return EPOCH + world.now + world.process.machine.clock_error

    return _like(
        time,
        time=wall_clock,
        time_ns=lambda: int(wall_clock() * 1e9),
        localtime=lambda when=None: time.gmtime(wall_clock() if when is None else when),
        monotonic=lambda: world.process.machine.monotonic(),
        clock_gettime=lambda clock: world.now,  # asked only for the clock that runs on through sleep
        sleep=lambda seconds: world.pass_time(world.stretched(seconds)),
    )


def simulated_random(world):
    def seeded(seed=None):
        return random.Random(world.rng.getrandbits(64) if seed is None else seed)

    return _like(random, Random=seeded, SystemRandom=seeded)


def _wait_for(world, waiters, condition, timeout):
    machine = world.process.machine
    deadline = None if timeout is None else machine.monotonic() + world.stretched(timeout)
    while not (result := condition()):
        if not world.wait(waiters, deadline and deadline - machine.monotonic()):
            return condition()
    return result


def simulated_threading(world):
    class Event:
        def __init__(self):
            self._is_set, self._waiters = False, {}

        def is_set(self):
            return self._is_set

        def set(self):
            self._is_set = True
            world.wake(self._waiters)

        def clear(self):
            self._is_set = False

        def wait(self, timeout=None):
            return self._is_set or world.wait(self._waiters, timeout and world.stretched(timeout))

    class Lock:
        is_reentrant = False

        def __init__(self):
            self._owner, self._depth, self._waiters = None, 0, {}

        def acquire(self, blocking=True, timeout=-1):
            if self._depth and not (self.is_reentrant and self._owner is greenlet.getcurrent()):
                patience = None if timeout < 0 else timeout
                if not blocking or not _wait_for(world, self._waiters, lambda: not self._depth, patience):
                    return False
            self._owner = greenlet.getcurrent()
            self._depth += 1
            return True

        def release(self, *exception):
            self._depth -= 1
            if self._waiters and not self._depth:
                world.wake(self._waiters)

        __enter__, __exit__ = acquire, release

    class RLock(Lock):
        is_reentrant = True

    class Condition(RLock):
        def __init__(self):
            super().__init__()
            self._notified = {}

        def wait_for(self, condition, timeout=None):
            if result := condition():
                return result
            self.release()
            try:
                return _wait_for(world, self._notified, condition, timeout)
            finally:
                self.acquire()

        def notify_all(self):
            world.wake(self._notified)

    class Thread:
        def __init__(self, target, args=(), name=None, daemon=None):
            self._work, self._ended, self._has_started = lambda: target(*args), Event(), False

        def start(self):
            self._has_started = True
            world.spawn(world.process, self._run)

        def is_alive(self):
            return self._has_started and not self._ended.is_set()

        def join(self, timeout=None):
            self._ended.wait(timeout)

        def _run(self):
            try:
                self._work()
            finally:
                self._ended.set()

    class Timer(Thread):
        def __init__(self, seconds, function, args=()):
            cancelled = Event()
            super().__init__(lambda: cancelled.wait(seconds) or function(*args))
            self.cancel = cancelled.set

    classes = {each.__name__: each for each in (Event, Lock, RLock, Condition, Thread, Timer)}
    # No thread is the main one, so none installs signal handlers.
    return _like(threading, **classes, current_thread=object, _register_atexit=lambda action: None)


def simulated_queue(world):
    class Queue:
        def __init__(self, maxsize=0):
            self._items, self._room, self._waiters = deque(), maxsize or float("inf"), {}

        def qsize(self):
            return len(self._items)

        def empty(self):
            return not self._items

        def full(self):
            return len(self._items) >= self._room

        def put(self, item):
            _wait_for(world, self._waiters, lambda: not self.full(), None)
            self._items.append(item)
            world.wake(self._waiters)

        def get(self):
            _wait_for(world, self._waiters, self.qsize, None)
            world.wake(self._waiters)
            return self._items.popleft()

        get_nowait = get

    return _like(queue, Queue=Queue, SimpleQueue=Queue)


class _Task(asyncio.Task):
    """A set of them has the same order in every run."""

    def __init__(self, coroutine, loop, number):
        self._number = number
        super().__init__(coroutine, loop=loop)
        self._log_destroy_pending = False

    def __hash__(self):
        return self._number


class EventLoop(asyncio.AbstractEventLoop):
    """An asyncio loop for one simulated process. It has timers and tasks, and no sockets."""

    def __init__(self, world, process):
        self._world, self._process = world, process
        self._ready = deque()
        self._numbers = itertools.count()
        self._tasks = weakref.WeakSet()
        process.held.callback(self._drop_tasks)

    def time(self):
        return self._process.machine.monotonic()

    def call_soon(self, callback, *arguments, context=None):
        return self._enqueue(asyncio.Handle(callback, arguments, self, context))

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_after(self._world.stretched(delay), callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(when - self.time(), callback, *arguments, context=context)

    def call_after(self, delay, callback, *arguments, context=None):
        """Like `call_later`, but without the world's slack."""

        def fire():
            if not handle.cancelled():
                self._ready.append(handle)
                self._run_ready()

        handle = asyncio.Handle(callback, arguments, self, context)
        self._world.schedule(self._process, delay, fire)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **unused):
        self._tasks.add(task := _Task(coroutine, self, next(self._numbers)))
        return task

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        """Only for callbacks: an exception that nobody took from a task shows whenever that is collected."""
        if self._process.alive and "handle" in context:
            self._world.errors.append(context["exception"])

    def _enqueue(self, handle):
        if not self._ready:
            self._world.schedule(self._process, 0, self._run_ready)
        self._ready.append(handle)
        return handle

    def _run_ready(self):
        asyncio._set_running_loop(self)
        try:
            while self._ready and self._process.alive:
                if not (handle := self._ready[0]).cancelled():
                    handle._run()
                self._ready.popleft()  # only now, so that what it adds needs no event of its own
        finally:
            asyncio._set_running_loop(None)

    def _drop_tasks(self):
        for task in list(self._tasks):
            with suppress(Exception):
                task.get_coro().close()
