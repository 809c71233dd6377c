"""One Ed25519 key is both a peer's libp2p identity and its signing key, so a peer ID is also a verifying key."""

from functools import lru_cache
from pathlib import Path
from typing import Self

import base58
from nacl.signing import SigningKey

from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.files import write_atomically

# libp2p's protobufs: a key type (RSA is 0, Ed25519 is 1), then the key's bytes.
_PRIVATE_KEY_PREFIX = b"\x08\x01\x12\x40"
_RSA_PREFIX = b"\x08\x00\x12"
# A peer ID is a multihash. An Ed25519 public key is short enough to stand in it unhashed.
_PEER_ID_PREFIX = b"\x00\x24\x08\x01\x12\x20"


class Identity:
    """An Ed25519 key. It signs, and its public half is a libp2p peer ID."""

    def __init__(self, key: SigningKey | None = None) -> None:
        self._key = key or SigningKey.generate()
        self.public_key = bytes(self._key.verify_key)
        self.id = peer_id_of(self.public_key)

    @classmethod
    def load(cls, path: Path) -> Self:
        raw = _read_key_file(path)
        if len(raw) == 68 and raw.startswith(_PRIVATE_KEY_PREFIX):
            identity = cls(SigningKey(raw[4:36]))
            if identity.public_key == raw[36:]:
                return identity
        raise ConfigError(
            f"{path} is not an identity file, or is damaged. It was left as it is: restore it, "
            "or name another file with --identity_path."
        )

    @classmethod
    def load_or_create(cls, path: Path) -> Self:
        if path.exists():
            return cls.load(path)
        identity = cls()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _PRIVATE_KEY_PREFIX + bytes(identity._key) + identity.public_key)
        except OSError as error:
            raise ConfigError(f"Cannot create the identity {path}: {error.strerror}. Name another path.") from None
        return identity

    def __repr__(self) -> str:
        return f"Identity({self.id})"

    def sign(self, message: bytes) -> bytes:
        """The signature, followed by the message."""
        return bytes(self._key.sign(message))


def is_rsa_identity(path: Path) -> bool:
    """Whether hivemind generated this file. Such a key serves for transport, but cannot sign our records."""
    return path.exists() and _read_key_file(path).startswith(_RSA_PREFIX)


def _read_key_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(8192)
    except OSError as error:
        raise ConfigError(f"Cannot read the identity {path}: {error.strerror}. Check the path.") from None


@lru_cache(maxsize=200_000)
def peer_id_of(public_key: bytes) -> str:
    return base58.b58encode(_PEER_ID_PREFIX + public_key).decode()


def public_key_of(peer_id: str) -> bytes:
    try:
        raw = base58.b58decode(peer_id) if len(peer_id) == 52 else b""
    except ValueError:
        raw = b""
    if len(raw) != 38 or not raw.startswith(_PEER_ID_PREFIX):
        raise ValueError(f"{peer_id!r:.80} is not a coordinator's ID; copy the one it logs, which starts with 12D3KooW")
    return raw[6:]
