"""The keys and the invitation that a role keeps in its state folder."""

from pathlib import Path

from swarmpulse.swarm.protocol.addresses import join_line
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.identity import Identity, is_rsa_identity
from swarmpulse.swarm.protocol.run_key import RunKey, without_keys
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.files import read_text, write_atomically
from swarmpulse.swarm.runtime.state_folder import StateFolder

JOIN_LINE_FILE = "join_line"
_INVITATION_FILE = "invitation"


class Credentials:
    """Finds, creates and keeps the files with which a role proves who it is and that it was invited."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder

    def transport_key_path(self, given: Path | None = None) -> Path:
        return given or Path(self._folder.memory.identity_path or self._folder.path / "identity.key")

    def signing_key_path(self, given: Path | None = None) -> Path:
        path = self.transport_key_path(given)
        return self._folder.path / "identity.key" if is_rsa_identity(path) else path

    def identity(self, given: Path | None = None) -> Identity:
        identity = Identity.load_or_create(self.signing_key_path(given))
        if given is not None:
            self._folder.remember(identity_path=str(given))
        return identity

    def invitation(self, given: Invitation | None, initial_peers: list[str]) -> Invitation | None:
        """The `given` invitation, or else the saved one unless `initial_peers` are all new to it."""
        path = self._folder.path / _INVITATION_FILE
        if given is not None or not path.exists():
            return given
        *words, secret = read_text(path, 2**20).split() or [""]
        try:
            return Invitation.parse(secret) if not initial_peers or set(initial_peers) & set(words) else None
        except ValueError as error:
            problem = (
                f"cannot be read: {error}" if "newer" in str(error) else "is damaged. Give your --invitation again"
            )
            raise ConfigError(f"{path} {problem}. It was left as it is.") from None

    def run_keys(self, given: list[RunKey]) -> list[RunKey]:
        """The `given` run keys, followed by the saved one, if any."""
        kept = self._folder.memory.run_key
        return [*given, *([RunKey(kept)] if kept else [])]

    def keep_run_key(self, key: RunKey | None) -> None:
        self._folder.remember(run_key=key and key.secret)

    def keep_join_line(self, line: str) -> None:
        """Save the whole join line for the organiser, and one without the key for the possibly public dashboard."""
        path = self._folder.path / JOIN_LINE_FILE
        if not path.exists() or path.read_bytes() != line.encode() + b"\n":
            write_atomically(path, line.encode() + b"\n")
        self._folder.remember(join_line=without_keys(line))

    def keep_invitation(self, invitation: Invitation | None, initial_peers: list[str]) -> None:
        if invitation is not None:
            line = join_line(initial_peers, "--invitation", invitation.reveal())
            write_atomically(self._folder.path / _INVITATION_FILE, line.encode() + b"\n")
