"""The key and the invitation that a role keeps in its state folder."""

from pathlib import Path

from swarmpulse.swarm.protocol.addresses import join_line
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.identity import Identity, is_rsa_identity
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.files import read_text, write_atomically
from swarmpulse.swarm.runtime.state_folder import StateFolder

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
        """The one that is given or else, if we are going back the same way, the one that got us in before."""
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

    def keep_invitation(self, invitation: Invitation | None, initial_peers: list[str]) -> None:
        if invitation is not None:
            line = join_line(initial_peers, "--invitation", invitation.reveal())
            write_atomically(self._folder.path / _INVITATION_FILE, line.encode() + b"\n")
