"""The errors that users see. Each message says what happened, to which value, and what to do next."""

from swarmpulse.schemas.text import printable


class SwarmpulseError(Exception):
    """The base of all errors that swarmpulse raises on purpose. A command ends with its `exit_code`."""

    exit_code = 1


class ConfigError(SwarmpulseError, ValueError):
    """An argument, a config file or a stored file cannot be used."""

    exit_code = 2


class HubUnreachable(ConfigError):
    """The Hugging Face Hub gave no definite answer, so other machines or a later start may still get the files."""

    exit_code = 3  # not 2, after which a service manager does not restart


class JoinError(SwarmpulseError):
    """The swarm, or the run in it, could not be reached."""

    exit_code = 3


class NodeDown(JoinError):
    """Our own network process has died or does not answer."""


def gist(error: Exception) -> str:
    """A library's error, short and harmless enough to quote in one of ours."""
    return printable(" ".join(str(error).split()) or type(error).__name__)[:300]
