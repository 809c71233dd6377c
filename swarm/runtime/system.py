import sys

from swarmpulse.swarm.runtime.errors import JoinError


def require_posix() -> None:
    if sys.platform == "win32":
        raise JoinError(
            "hivemind does not run on native Windows. Install WSL2 (`wsl --install`) and run swarmpulse inside it. "
            "The guards and logging work here without it."
        )
