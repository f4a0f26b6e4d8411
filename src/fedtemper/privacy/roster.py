"""A site's keys, and the roster of all sites' public keys that the coordinator distributes."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import Field

from fedtemper.config.types import Schema
from fedtemper.storage import create_corruption_error, exists, write_secret

PublicKey = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class SignedKey(Schema):
    """A site's key-exchange key for one run, signed with its identity key."""

    identity: PublicKey
    exchange: PublicKey
    signature: Annotated[str, Field(pattern="^[0-9a-f]{128}$")]


Roster = Mapping[str, SignedKey]  # by the sites' names


@dataclass(frozen=True)
class RunKeys:
    """One site's private keys in one run."""

    name: str
    run_key: str
    identity: Ed25519PrivateKey = field(repr=False)
    exchange: X25519PrivateKey = field(repr=False)

    def sign_exchange_key(self) -> SignedKey:
        exchange = self.exchange.public_key().public_bytes_raw().hex()
        return SignedKey(
            identity=self.identity.public_key().public_bytes_raw().hex(),
            exchange=exchange,
            signature=self.identity.sign(_build_signed_message(self.run_key, self.name, exchange)).hex(),
        )

    def derive_shared_secrets(self, roster: Roster) -> dict[str, bytes]:
        """Return the X25519 secret with each peer in `roster`. Raise ValueError if the roster is forged."""
        if roster.get(self.name) != self.sign_exchange_key():
            raise ValueError("it does not have this site's key")
        for name, key in roster.items():
            check_signature(self.run_key, name, key)
        public_keys = [public for key in roster.values() for public in (key.identity, key.exchange)]
        if len(set(public_keys)) < len(public_keys):
            raise ValueError("it has one key under two names")
        return {
            name: self.exchange.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key.exchange)))
            for name, key in roster.items()
            if name != self.name
        }


def check_signature(run_key: str, name: str, key: SignedKey) -> None:
    signer = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key.identity))
    try:
        signer.verify(bytes.fromhex(key.signature), _build_signed_message(run_key, name, key.exchange))
    except InvalidSignature:
        raise ValueError(f"the key of {name} is not signed by that site for this run") from None


def compute_fingerprint(roster: Roster) -> str:
    """Return a hash of the names and identity keys in `roster`, which is stable across runs."""
    members = sorted((name, key.identity) for name, key in roster.items())
    # Whoever invents a site for each of two victims needs only a collision, so 160 bits give 80.
    digits = hashlib.sha256(json.dumps(members).encode()).hexdigest()[:40]
    return "-".join(digits[start : start + 5] for start in range(0, len(digits), 5))


def load_or_create_key[Key: (Ed25519PrivateKey, X25519PrivateKey)](
    path: Path, generate: Callable[[], Key]
) -> Key:
    """Return the private key in `path`, after writing one from `generate` if the file is missing."""
    fresh = generate()
    if not exists(path):
        write_secret(path, serialize_private_key(fresh))
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        raise create_corruption_error(path, "it holds no key") from None
    if not isinstance(key, type(fresh)):
        raise create_corruption_error(path, "it holds another kind of key")
    return key


def serialize_private_key(key: PrivateKeyTypes) -> str:
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key.private_bytes(*form).decode()


def _build_signed_message(run_key: str, name: str, exchange: str) -> bytes:
    return json.dumps(["fedtemper exchange key", run_key, name, exchange]).encode()
