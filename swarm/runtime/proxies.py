"""Naming a proxy in an error about the network."""

import os

_VARIABLES = ("all_proxy", "https_proxy", "http_proxy")


def proxy_hint() -> str:
    """A sentence to append, if a proxy is set. Its address may hold a password, so only the variable is named."""
    names = sorted(name for name, value in os.environ.items() if value and name.lower() in _VARIABLES)
    return f" Requests go through the proxy in {' and '.join(names)}, which may be the cause." if names else ""
