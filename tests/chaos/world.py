"""Two coordinators, a bootstrap node, several peers and a stranger: real processes, each on its own host and disk."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
from nacl.signing import SigningKey
from wire import Wire, address_of
from witness import Witness

from support import wait_until
from support.processes import Machine
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import order_type
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.swarm.protocol.identity import Identity

HERE = Path(__file__).parent
REPORT_PERIOD = 2.0
PATIENCE = 240
_TIME_ON_THE_WAY = 0.5  # a report that is due has yet to be signed and stored
_TASK = """
[task]
sequence_length = 8
target_batch_size = 64
sync.method = "%s"
timing = { matchmaking_time = 1, averaging_timeout = 5 }
"""


class Broken(AssertionError):
    """An invariant does not hold."""


class Host:
    def __init__(self, world, name, number):
        self.name, self.ip, self._world = name, address_of(number), world
        self.disk = world.folder / name
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "disk", self.disk], check=True)
        world.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        key = SigningKey(world.rng.randbytes(32))  # it decides which keys this host is a replica of
        (self.disk / "identity.key").write_bytes(b"\x08\x01\x12\x40" + bytes(key) + bytes(key.verify_key))
        self.id = Identity.load(self.disk / "identity.key").id
        self.listening = f"/ip4/{self.ip}/tcp/4001"
        self.address = f"{self.listening}/p2p/{self.id}"
        self.witnesses, self.forgiven, self.process, self.command = [], 0, None, []

    def start(self):
        path = self._world.folder / f"{self.name}-{len(self.witnesses)}.witness"
        self.witnesses.append(Witness(path))
        self.witnesses[-1]["step"] = max(witness["step"] for witness in self.witnesses)
        script = [HERE / "stranger.py"] if self.name == "stranger" else [HERE / "role.py", path]
        self.process = self._world.machine.start(
            "ip", "netns", "exec", self.name, sys.executable, *script, *self.command
        )

    def await_start(self):
        """A start that fails, as it may while other things are broken, is repeated as its user would."""
        for _ in range(10):
            wait_until(lambda: self.process.popen.poll() is not None or self.is_up(), PATIENCE)
            if self.is_up():
                return
            if self.process.wait() not in (2, 3):
                break
            self.start()
        raise Broken(f"{self.name} does not start: {self.process.err[-2000:]}")

    def is_up(self):
        return "swarmpulse peer --initial_peers" in self.process.out

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return [main := psutil.Process(self.process.popen.pid), *main.children(recursive=True)]
        return []

    def daemons(self):
        found = []
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                found += [process] * (process.name() == "p2pd")
        return found

    def end(self, how=signal.SIGKILL):
        self.check_alive()
        self.process.popen.send_signal(how)
        self.process.wait(PATIENCE)
        self.forgiven += self.witnesses[-1].samples_of_last(REPORT_PERIOD + _TIME_ON_THE_WAY)

    def check_alive(self):
        if (code := self.process.popen.poll()) is not None:
            raise Broken(f"{self.name} exited with {code}: {self.process.err[-2000:]}")

    def samples(self):
        return sum(witness["samples"] for witness in self.witnesses)

    def order(self, command, **flags):
        with self.store() as store:
            return order_type(command)(**flags).give(RunControls(store.folder, store.database, store.status))

    def store(self):
        return closing(RunStore(self.disk, None))

    def status(self):
        with self.store() as store:
            return store.status()


class World(ExitStack):
    def __init__(self, folder, rng, loops=3, trainers=2, method="sparse", **link):
        super().__init__()
        self.method = method
        self.folder, self.rng, temporary = folder, rng, folder / "tmp"
        temporary.mkdir(parents=True)
        peers = [f"loop{n}" for n in range(loops)] + [f"trainer{n}" for n in range(trainers)]
        names = ["seed", "owner", "standby", "stranger", *peers]
        self.wire = self.enter_context(closing(Wire(names, **link)))
        self.machine = Machine(folder, temporary)
        self.seed, self.owner, self.standby, self.stranger, *self.peers = (
            Host(self, *each[::-1]) for each in enumerate(names)
        )
        self.callback(self.machine.kill)
        self.coordinators = [self.owner, self.standby]
        self.roles = [self.seed, *self.coordinators, *self.peers]

    def start(self):
        (self.folder / "run.toml").write_text(
            f"report_period = {REPORT_PERIOD}\nrefresh_period = 1\n{_TASK % self.method}"
        )
        through_seed = ["--initial_peers", self.seed.address]
        self.seed.command = ["bootstrap"]
        self.owner.command = ["coordinator", "--run_id", "run", "--config", "run.toml", *through_seed]
        self.owner.command += ["--public"] * (ord(self.owner.id[-1]) % 2)  # only then is the seed a mirror too
        for host in self.seed, self.owner:
            host.command += ["--state_dir", host.disk, "--host_maddrs", host.listening]
        self._start(self.seed, self.owner)
        line = self.owner.disk / "join_line"
        wait_until(line.exists)
        address = self.seed.address + "".join(line.read_text().strip().partition("/key/")[1:])
        through_seed = ["--initial_peers", address]
        self.standby.command = ["coordinator", "--standby", "--dashboard", "off", *through_seed]
        for peer in self.peers:
            peer.command = ["peer", "--device", "cpu", "--train_on_battery", "--duty_cycle", 0.05, *through_seed]
            peer.command += ["--start_over"] * (self.method == "allreduce")  # faults can take all who have the weights
        for host in self.standby, *self.peers:
            host.command += ["--state_dir", host.disk, "--host_maddrs", host.listening]
            if host.name.startswith("loop"):
                options = {"initial_peers": address, "state_dir": str(host.disk), "name": host.name}
                options |= {"client_mode": host.name == "loop1", "host_maddrs": host.listening}
                host.command = ["loop", json.dumps(options)]
        self.owner.order("standby", subject=self.standby.id)
        with self.owner.store() as store:
            self.stranger.command = [self.stranger.ip, self.seed.address, self.owner.id, store.database.spec().instance]
        self._start(self.standby, self.stranger, *self.peers)
        self.await_calm()

    def await_calm(self):
        """Until both coordinators have had a new report from every peer."""
        began = time.time()

        def all_heard():
            for host in self.roles:
                host.check_alive()
            heard = [
                peer.last_report_at for host in self.coordinators for peer in host.status().peers if peer.id in ids
            ]
            return len(heard) == 2 * len(ids) and all(began + 1 < at <= time.time() for at in heard)

        ids = {peer.id for peer in self.peers}
        self.wait(all_heard, "the coordinators do not hear every peer")

    def wait(self, condition, problem):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > give_up:
                raise Broken(problem() if callable(problem) else problem)
            time.sleep(0.2)

    def _start(self, *hosts):
        for host in hosts:
            host.start()
        for host in hosts:
            host.await_start()
