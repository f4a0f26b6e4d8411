"""The coordinator's directory: its certificates, and the sites that it has invited."""

import datetime
import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from natsort import natsorted
from pydantic import Field

from fedtemper.config.types import Schema
from fedtemper.errors import UsageError, suggest_closest_name
from fedtemper.privacy.roster import serialize_private_key
from fedtemper.storage import exists, write_secret, write_text

_PEM = serialization.Encoding.PEM
_SITE_NAME = r"\w[\w.-]{0,63}"
_VALID_FOR = datetime.timedelta(days=3650)


class Invitation(Schema):
    """All that a site needs to join. It holds the site's private key."""

    name: Annotated[str, Field(pattern=f"^{_SITE_NAME}$")]
    address: str
    authority: str
    key: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            invitation = cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
            split_address(invitation.address)
            invitation.load_private_key()
            x509.load_pem_x509_certificate(invitation.authority.encode())
        except ValueError:
            raise UsageError(
                f"{path} is not an invitation, or is damaged. Ask the coordinator for one."
            ) from None
        return invitation

    def load_private_key(self) -> ec.EllipticCurvePrivateKey:
        key = serialization.load_pem_private_key(self.key.encode(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("not an elliptic-curve key")
        return key


class CoordinatorDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.authority_file = self.path / "ca.crt"
        self.certificate_file = self.path / "server.pem"
        self.key_file = self.path / "server.key"
        self.address_file = self.path / "address"
        self.sites_directory = self.path / "sites"

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        directory = cls(path)
        if not exists(directory.address_file):
            raise UsageError(
                f"{path} is not a coordinator's directory. Make one with: fedtemper coordinator init"
            )
        return directory

    @property
    def address(self) -> str:
        return self.address_file.read_text(encoding="utf-8-sig").strip()

    def create(self, address: str) -> None:
        host, _ = split_address(address)
        if exists(self.path) and any(self.path.iterdir()):
            raise UsageError(f"{self.path} exists and is not empty. Choose another directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        self.path.chmod(0o700)
        self.sites_directory.mkdir()
        # The authority's key is not kept, so nothing else can ever be signed in its name.
        authority, server = _generate_key(), _generate_key()
        self.authority_file.write_bytes(_create_certificate(authority, authority, None))
        self.certificate_file.write_bytes(_create_certificate(server, authority, host))
        write_secret(self.key_file, serialize_private_key(server))
        write_text(self.address_file, address + "\n")

    def load_site_keys(self) -> dict[str, bytes]:
        """Return each invited site's public key, in client order.

        Flower compares keys as text, so the line ends are made those that a site sends.
        """
        return {
            file.stem: file.read_text(encoding="utf-8-sig").strip().encode() + b"\n"
            for file in natsorted(self.sites_directory.glob("*.pub"), key=lambda f: f.stem)
        }

    def invite(self, name: str, out: Path) -> None:
        """Generate a key for the site `name`, register its public part, and write the invitation to `out`."""
        if not re.fullmatch(_SITE_NAME, name):
            raise UsageError(f"A site cannot be called {name!r}. Use letters, digits, dots and dashes.")
        if name.casefold() in map(str.casefold, self.load_site_keys()):
            raise UsageError(f"{name} is already invited. To replace its invitation, revoke it first.")
        if exists(out):
            raise UsageError(f"{out} exists. Choose another --out.")
        key = _generate_key()
        invitation = Invitation(
            name=name,
            address=self.address,
            authority=self.authority_file.read_text(),
            key=serialize_private_key(key),
        )
        write_secret(out, invitation.model_dump_json(indent=1))
        write_text(self.sites_directory / f"{name}.pub", serialize_public_key(key).decode())

    def revoke(self, name: str) -> None:
        if name not in (sites := self.load_site_keys()):
            raise UsageError(
                f"No site {name} is invited. {suggest_closest_name(name, sites) if sites else ''}".strip()
            )
        (self.sites_directory / f"{name}.pub").unlink()


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if (
            parts.hostname
            and parts.port
            and parts.netloc == address
            and address.isascii()
            and "@" not in address
        ):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"{address} should be HOST:PORT, such as fl.example.org:8443.")


def serialize_public_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def _generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _create_certificate(
    key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, host: str | None
) -> bytes:
    """Return the PEM certificate of the server `host` or, if that is None, of the certificate authority."""

    def build_name(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"fedtemper {role}")])

    def build_alternative_name(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    model = build_name("coordinator" if host else "authority")
    usage = x509.KeyUsage(
        True,
        False,
        False,
        False,
        False,
        key_cert_sign=not host,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(build_name("authority"), model, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + _VALID_FOR)
        .add_extension(x509.BasicConstraints(ca=not host, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    if host:
        hosts = [build_alternative_name(item) for item in dict.fromkeys((host, "127.0.0.1"))]
        builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    return builder.sign(signer, hashes.SHA384()).public_bytes(_PEM)
