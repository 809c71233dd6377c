"""The libp2p daemon and the links between machines. hivemind's DHT and our `Agent` run on top, as they are."""

import asyncio
import pickle
from functools import partial
from types import SimpleNamespace

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2P, P2PDaemonError, P2PHandlerError, PeerID
from hivemind.utils.multiaddr import Multiaddr

from support.simulation.scheduler import Process
from support.simulation.stdlib import EventLoop
from swarmpulse.swarm.dht.agent import Agent
from swarmpulse.swarm.protocol.addresses import port_of
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.runtime.errors import JoinError, NodeDown

_SILENCE = 20.0  # until a connection that carries nothing is given up
_SMALL = 2**14  # bytes. Such a message shares a busy link, and a larger one queues for it
_OVERHEAD = 100


class Network:
    """`cut` holds the pairs of machines that cannot reach each other."""

    def __init__(self, world):
        self.world = world
        self.cut = set()
        self.by_port = {}
        self.by_id = {}

    def carries(self, one, other):
        if one is other:
            return True
        are_up = one.online and other.online and one.asleep_since is None and other.asleep_since is None
        return are_up and not (self.cut and frozenset([one, other]) in self.cut)

    def delay(self, sender, receiver, size):
        now, size = self.world.now, size + _OVERHEAD
        if size < _SMALL:
            return sender.latency + receiver.latency + size / min(sender.up, receiver.down)
        sender.up_free_at = max(now, sender.up_free_at) + size / sender.up
        receiver.down_free_at = max(now, receiver.down_free_at) + size / receiver.down
        return sender.latency + receiver.latency + max(sender.up_free_at, receiver.down_free_at) - now

    async def knock(self, route):
        """Returns the daemon that listens there."""
        machine = self.world.process.machine
        daemon = self.by_port.get(port_of(route))
        if daemon is not None and not (self.carries(machine, daemon.machine) and daemon.machine.public):
            await asyncio.sleep(_SILENCE / 2)
            raise TimeoutError
        await asyncio.sleep(2 * machine.latency)
        if daemon is None or not daemon.process.alive:
            raise ConnectionRefusedError("connection refused")
        return daemon


class Daemon:
    """What hivemind knows as `P2P._client`."""

    def __init__(self, network, process, loop, peer_id, addresses):
        self.process, self.machine, self.loop, self.peer_id = process, process.machine, loop, peer_id
        self.control = SimpleNamespace(
            unary_handlers={}, _pending_calls={}, _handler_tasks={}, _read_task=loop.create_future()
        )
        self.connections = {}
        self._network = network
        self._addresses = addresses
        self._answering = {}
        for address in addresses:
            network.by_port[port_of(address)] = network.by_id[peer_id] = self
        process.held.callback(self._hang_up)

    async def identify(self):
        return self.peer_id, list(map(Multiaddr, self._addresses))

    async def add_unary_handler(self, name, handler, balanced=False):
        self.control.unary_handlers[name] = handler

    async def connect(self, peer_id, routes):
        if peer_id == self.peer_id:
            raise P2PDaemonError("dial to self attempted")
        if peer_id not in self.connections:
            other = await self._network.knock(str(routes[0]))
            if other.peer_id != peer_id:
                raise P2PDaemonError("peer id mismatch")
            self._link(other)

    async def call_unary_handler(self, peer_id, name, request):
        other = self.connections.get(peer_id)
        if other is None:  # libp2p finds any node that listens
            other = self._network.by_id.get(peer_id)
            if other is None or other is self or not other.process.alive or not other.machine.public:
                await asyncio.sleep(2 * self.machine.latency)
                raise P2PDaemonError("failed to dial")
            if self._network.carries(self.machine, other.machine):
                self._link(other)
        reply = self.loop.create_future()
        other._answering[reply] = self
        self._send(other, len(request), partial(other._answer, self, name, request, reply), reply, self)
        try:
            return await reply
        finally:
            other._answering.pop(reply, None)

    def close(self):
        """`P2P.__del__` calls it."""

    def _link(self, other):
        self.connections[other.peer_id], other.connections[self.peer_id] = other, self

    def _send(self, other, size, deliver, reply, caller):
        def arrive():
            deliver() if self._network.carries(self.machine, other.machine) else lose()

        def lose():
            caller.loop.call_after(_SILENCE, _fail, reply, P2PDaemonError("i/o timeout"))

        if self._network.carries(self.machine, other.machine):
            other.loop.call_after(self._network.delay(self.machine, other.machine, size), arrive)
        else:
            lose()

    def _answer(self, caller, name, request, reply):
        async def answer():
            try:
                content = await self.control.unary_handlers[name](request, caller.peer_id)
            except Exception as error:
                self._send(caller, 0, partial(_fail, reply, P2PHandlerError(repr(error))), reply, caller)
            else:
                self._send(caller, len(content), lambda: reply.done() or reply.set_result(content), reply, caller)

        self.loop.create_task(answer())

    def _hang_up(self):
        for reply, caller in self._answering.items():
            delay = self.machine.latency + caller.machine.latency
            caller.loop.call_after(delay, _fail, reply, P2PDaemonError("stream reset"))
        for other in self.connections.values():
            if other.connections.get(self.peer_id) is self:
                del other.connections[self.peer_id]


def _fail(reply, error):
    if not reply.done():
        reply.set_exception(error)


class DhtProcess:
    """In the place of the product's, and also its channel. Calls are pickled, as they are between real processes."""

    def __init__(self, network, placing):
        self._world = world = network.world
        self.process = Process(world.process.machine, f"{world.process.name}'s node", parent=world.process)
        self.channel = self
        self._loop = EventLoop(world, self.process)
        self._calls = {}
        self.process.held.callback(lambda: [world.wake(waiters) for waiters in self._calls.values()])
        key = placing.identity_path
        peer_id = PeerID.from_base58((Identity.load(key) if key else Identity()).id)
        listening = [each.replace("0.0.0.0", "127.0.0.1") for each in placing.host_maddrs]
        self.dht = SimpleNamespace(peer_id=peer_id, client_mode=not listening)
        p2p = P2P()
        p2p.peer_id, p2p._client = peer_id, Daemon(network, self.process, self._loop, peer_id, listening)
        p2p._client_listen_maddr = None
        self._run(partial(self._start, p2p, DHTID.generate(source=key.read_bytes()) if key else None), None)

    @property
    def closed(self):
        return not self.process.alive

    def call(self, method, *arguments, timeout):
        async def run(sent):
            try:
                return pickle.dumps((await method(self._agent, *pickle.loads(sent)), None))
            except Exception as error:
                return pickle.dumps((None, f"The network process failed in {method.__name__}: {error!r}"))

        result, error = pickle.loads(self._run(partial(run, pickle.dumps(arguments)), timeout))
        if error is not None:
            raise JoinError(error)
        return result

    def close(self):
        self.process.kill()

    async def _start(self, p2p, node_id):
        node = await DHTNode.create(p2p, node_id, client_mode=self.dht.client_mode, backoff_rate=1.0)
        self._agent = Agent(node)
        serving = self._loop.create_future()
        self._task = self._loop.create_task(self._agent.run(serving))
        await serving

    def _run(self, make_coroutine, timeout):
        async def run():
            results.append(await make_coroutine())
            self._world.wake(waiters)

        results, waiters = [], {}
        if not self.closed:
            self._loop.create_task(run())
            self._calls[id(waiters)] = waiters
            self._world.wait(waiters, timeout)
            del self._calls[id(waiters)]
        if not results:
            raise NodeDown("The network process does not answer.")
        return results[0]


async def serve(agent, serving):
    """In the place of the channel's other end."""
    serving.set_result(None)
    await asyncio.get_running_loop().create_future()
