"""The version check for transformers: the callbacks work with version 4, but building a run's task needs 5."""

from importlib.metadata import version

from swarmpulse.swarm.runtime.errors import ConfigError


def require_transformers_5() -> None:
    """Version 4 overlooks settings in the configs that version 5 writes, and would silently build another model."""
    if (installed := version("transformers")).startswith("4."):
        raise ConfigError(
            f"Building a run's model takes transformers 5, and this environment has {installed}. Upgrade it, or give "
            "the swarmpulse command an environment of its own, with pipx or uv."
        )
