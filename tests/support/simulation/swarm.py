"""One simulated run, from its start through bursts of faults to its stop."""

import hashlib
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from functools import partial
from io import StringIO

from loguru import logger

from support.simulation import faults, invariants
from support.simulation.hosts import WIDTH, CoordinatorHost, PeerHost
from support.simulation.invariants import Broken, require
from support.simulation.outside import simulated
from support.sparse import Net

_TIME_TO_OBEY = 150.0  # it may take a failed join, a redial and a poll, one after another
_STEPS_TO_COUNT = 8


class Swarm:
    """`log` has every host's lines, with their times. `fault_counts` has the faults and orders, by kind."""

    def __init__(self, world, folder, plan):
        self.world, self.folder, self.plan = world, folder, plan
        self.rng = random.Random(f"faults {plan.seed}")
        self.log, self.fault_counts, self.orders_given = [], Counter(), set()
        self.is_ending = False
        self.last_rollback = 0
        self.addresses, self.coordinators, self.peers = [], [], []
        self._steps_seen = {}

    @property
    def hosts(self):
        return self.coordinators + self.peers

    @property
    def digest(self):
        """Of all that was logged, and of the number of events."""
        text = "\n".join([*self.log, str(self.world.events)]).replace(str(self.folder), "")
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def run(self):
        self.start()
        self.train(self.plan.calm_steps)
        for _ in range(self.plan.bursts):
            self.suffer()
            self.recover()
        self.stop()

    def start(self):
        plan = self.plan
        periods = {"report_period": plan.report_period, "refresh_period": plan.report_period / 2}
        model = None if plan.dealt else Net(width=WIDTH)
        self.owner = self._add_coordinator("owner", run_id="run", task=plan.task, model=model, **periods)
        if plan.standby:
            standby = self._add_coordinator("standby", standby=True, initial_peers=list(self.addresses))
            self.owner.role.add_standby(standby.id)
        for number, (batch_size, machine) in enumerate(plan.peer_machines()):
            self.peers.append(PeerHost(self, f"peer-{number}", batch_size, **machine))
            self.peers[-1].start()
            self.world.pass_time(self.rng.uniform(0, min(2, 60 / plan.peers)))
        self.expect(lambda: len(self.status().peers) == plan.peers, "all peers join", _TIME_TO_OBEY)

    def status(self):
        return self.owner.role.status()

    def train(self, steps):
        """Without faults. Every peer that is quick enough gets work accepted."""

        def idle():
            now = accepted()
            return [host for host in able if now.get(host.id, 0) <= before.get(host.id, 0)]

        def accepted():
            return {row.id: row.samples_accepted or 0 for row in self.status().peers}

        plan = self.plan
        able = [host for host in self.peers if host.machine.batch_time <= 2 * plan.step_time]
        before, goal = accepted(), (self.status().model_step or 0) + steps
        patience = _TIME_TO_OBEY + (3 * steps + _STEPS_TO_COUNT) * (plan.step_time + 2)
        self.expect(lambda: (self.status().model_step or 0) >= goal, f"the run reaches step {goal}", patience)
        self.expect(lambda: not idle(), lambda: f"{idle()} get work accepted", patience)
        invariants.work_is_dropped_only_for_a_cause(self, self.status())
        invariants.memory_stays_bounded(self)

    def suffer(self):
        """Faults and orders that overlap, each lasting from a moment to a few steps."""
        count = self.rng.randint(1, 10) * min(len(self.hosts), 10)
        threads = [threading.Thread(target=self._strike) for _ in range(count)]
        for thread in threads:
            thread.start()
        self.expect(lambda: not any(each.is_alive() for each in threads), "the faults pass", float("inf"))

    def recover(self):
        """Every order is obeyed, and then the run goes on with everybody."""
        self._await_obedience()
        owner = self.owner.role
        if owner.status().state == "paused":
            computed = [host.computed for host in self.peers]
            self.world.pass_time(20)
            require(computed == [host.computed for host in self.peers], "a peer computed during a pause")
        owner.resume()
        for banned in owner._context.spec.banned:
            owner.ban(banned, undo=True)
        self._await_obedience()
        self.world.pass_time(self.plan.report_period)  # for figures from after any rollback
        self.train(1)

    def stop(self):
        self.is_ending = True
        owner = self.owner.role
        owner.stop(now=self.rng.random() < 0.5)
        patience = _TIME_TO_OBEY + min(4 * self.plan.step_time, 600) + self._longest_batch()
        running = lambda: [host for host in self.peers if host.is_running]  # noqa: E731
        self.expect(lambda: not running(), lambda: f"{running()} obey the stop", patience)
        self.expect(lambda: all(host.role.wait(0) for host in self.coordinators), "the run ends", _TIME_TO_OBEY)
        self.world.pass_time(2 * self.plan.report_period)
        for host in self.peers:
            require(host.ending.ending == "organiser", f"{host} ended with {host.ending}")
        invariants.all_end_with_the_same_bits(self)
        invariants.every_sample_is_accounted_for_once(self, self.status())
        invariants.work_is_dropped_only_for_a_cause(self, self.status())

    def expect(self, condition, what, patience):
        """Wait for it, and check meanwhile what must hold at all times."""
        give_up = self.world.now + patience
        while not condition():
            if self.world.errors:
                raise self.world.errors.pop(0)
            if self.world.now > give_up:
                raise Broken(f"{patience:,.0f} s were not enough until {what() if callable(what) else what}")
            invariants.steps_never_fall_unasked(self, self._steps_seen)
            invariants.no_honest_peer_is_left_out(self)
            self.world.pass_time(min(max(0.5, self.plan.step_time / 10), 10))

    def note(self, message):
        """A sink for loguru. A traceback in the log is a fault of ours, whatever has happened outside."""
        text = message.record["message"]
        self.log.append(f"{self.world.now:10.3f} {self.world.process.name:<8} {text}")
        if "Traceback" in text:
            self.world.errors.append(Broken(f"{self.world.process.name} logged: {text}"))

    def _add_coordinator(self, name, **options):
        self.coordinators.append(host := CoordinatorHost(self, name, **options))
        host.start()
        self.expect(lambda: host.role, f"the {name} starts", _TIME_TO_OBEY)
        self.addresses += host.role.addresses
        return host

    def _longest_batch(self):
        return max(host.machine.batch_time for host in self.peers)

    def _await_obedience(self):
        left = partial(invariants.disobedience, self)
        self.expect(lambda: not left(), lambda: f"all obey: {left()}", _TIME_TO_OBEY + 2 * self._longest_batch())

    def _strike(self):
        rng, step_time = self.rng, self.plan.step_time
        time.sleep(rng.uniform(0, 100 + step_time))
        if rng.random() < 0.2:
            return self._order(rng.choice(faults.ORDERS))
        hosts, kinds = (
            (self.peers, faults.OF_PEERS) if rng.random() < 0.7 else (self.coordinators, faults.OF_COORDINATORS)
        )
        host, fault = rng.choice(hosts), rng.choice(kinds)
        while host.is_troubled:
            time.sleep(1)
        seconds = rng.choice([1, 1, 5, 5, 20, 70, step_time / 2]) * rng.uniform(0.5, 1.5)
        logger.info("FAULT: {} of {}, for {:.0f} s", fault.__name__, host, seconds)
        self.fault_counts[fault.__name__] += 1
        host.faults.add(fault.__name__)
        host.is_troubled = True
        fault(self, host, seconds)
        host.is_troubled = False
        return logger.info("FAULT: {} of {} is over", fault.__name__, host)

    def _order(self, order):
        """On the owner's machine, where it shares that process's fate."""

        def give():
            logger.info("ORDER: {}", order.__name__)
            self.fault_counts[order.__name__] += 1
            self.orders_given.add(order.__name__)
            order(self, owner)

        if (owner := self.owner.role) is not None and self.owner.machine.asleep_since is None:
            self.world.spawn(self.owner.process, lambda: self.owner.role is owner and give())


@contextmanager
def swarm_of(plan, folder):
    with simulated(folder, plan.seed, plan.slack) as world, redirect_stdout(StringIO()):
        swarm = Swarm(world, folder, plan)
        sink = logger.add(swarm.note, level="INFO", format="{message}")
        try:
            yield swarm
        finally:
            logger.remove(sink)
