"""Where the dashboard listens."""

import errno
import re
import socket
from typing import Annotated

from pydantic import BeforeValidator

from swarmpulse.swarm.runtime.errors import ConfigError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8765
OFF = "off"


def _parse(value: object) -> str:
    text = str(value).strip().removeprefix("http://").rstrip("/")
    if text.lower() in (OFF, "false", "none", "no"):
        return OFF
    found = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9.-]{0,253}):)?([0-9]{1,5})", text)
    if found is None or int(found[2]) > 65535:
        raise ValueError(f"{value!r:.80} is not HOST:PORT. Write it like {DEFAULT_HOST}:{DEFAULT_PORT}, or as off")
    return f"{found[1] or DEFAULT_HOST}:{int(found[2])}"


Endpoint = Annotated[str, BeforeValidator(_parse)]


def listen(endpoint: str | None) -> socket.socket:
    """Open the dashboard's listening socket. Without an `endpoint`, try the default port and then any free one."""
    host, _, port = (endpoint or f"{DEFAULT_HOST}:{DEFAULT_PORT}").rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except (OSError, TypeError) as error:  # a malformed host name is a TypeError
        if endpoint is None:
            return listen(f"{DEFAULT_HOST}:0")
        busy = getattr(error, "errno", None) == errno.EADDRINUSE
        problem = "the port is in use" if busy else "that is no address of this machine, or the port needs root"
        raise ConfigError(f"Cannot serve the dashboard at {endpoint}: {problem}. Give another --dashboard.") from None


def endpoint_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{host}:{port}"


def url_of(endpoint: str) -> str:
    """The dashboard's URL from this machine: a wildcard host becomes the loopback address."""
    return "http://" + re.sub(r"^0\.0\.0\.0", "127.0.0.1", endpoint.replace("[::]", "[::1]")) + "/"
