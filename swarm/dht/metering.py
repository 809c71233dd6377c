"""Counts and throttles the transfers of a forked hivemind process, through its node's `Traffic`."""

import asyncio
import time
from typing import Any

from hivemind.p2p import P2P

from swarmpulse.swarm.runtime.traffic import Traffic

_traffic = Traffic()


def meter_this_process(traffic: Traffic) -> None:
    """Patch the two functions through which averagers' streams pass. The DHT's own calls are not metered."""
    global _traffic
    _traffic = traffic
    send = P2P.send_raw_data
    receive = P2P.receive_raw_data

    async def metered_send(data: bytes, writer: asyncio.StreamWriter, **options: Any) -> None:
        await throttle_upload(len(data))
        await send(data, writer, **options)

    async def metered_receive(reader: asyncio.StreamReader) -> bytes:
        data: bytes = await receive(reader)
        delay = traffic.down.delay
        traffic.down.add(len(data), time.monotonic())
        await asyncio.sleep(delay)  # the sender stalls once the buffers in between are full
        return data

    P2P.send_raw_data = staticmethod(metered_send)
    P2P.receive_raw_data = staticmethod(metered_receive)


async def throttle_upload(size: int) -> None:
    delay = _traffic.up.delay
    _traffic.up.add(size, time.monotonic())  # before the sleep, or concurrent parts would all leave together
    await asyncio.sleep(delay)
