"""Certificates, checked at start-up: gRPC would accept a wrong file, and then fail every handshake."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import grpc

from paceline_services.errors import SetupError
from paceline_services.files import decode_text
from paceline_services.settings import ServerSettings


@dataclass(frozen=True)
class Identity:
    """A certificate chain and its key. With `authorities`, peers need a certificate signed by one of them."""

    context: ssl.SSLContext  # for an HTTPS server
    chain: bytes
    key: bytes = field(repr=False)
    authorities: bytes | None = None

    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.chain)], self.authorities, require_client_auth=self.authorities is not None
        )

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authorities, self.key, self.chain)


def public_identity(certfile: str | None, keyfile: str | None) -> Identity | None:
    """From --ssl-certfile and --ssl-keyfile. As in vLLM, one file may hold both."""
    if certfile is None:
        if keyfile is not None:
            raise SetupError("--ssl-keyfile needs --ssl-certfile")
        return None
    return _identity("--ssl", certfile, keyfile or certfile, None)


def mutual_identity(settings: ServerSettings) -> Identity | None:
    certfile, keyfile, authorities = settings.mtls_certfile, settings.mtls_keyfile, settings.mtls_ca_certs
    if certfile is keyfile is authorities is None:
        return None
    if not (certfile and keyfile and authorities):
        raise SetupError("mutual TLS needs all of --mtls-certfile, --mtls-keyfile and --mtls-ca-certs")
    return _identity("--mtls", certfile, keyfile, read_authorities("--mtls-ca-certs", authorities))


def read_authorities(flag: str, path: str) -> bytes:
    text = _read(flag, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text.decode())
    except (ssl.SSLError, ValueError):
        raise SetupError(f"{flag} {path} holds no certificate in PEM form") from None
    return text


def _identity(prefix: str, certfile: str, keyfile: str, authorities: bytes | None) -> Identity:
    def refuse_password() -> NoReturn:
        raise SetupError(f"{prefix}-keyfile {keyfile} is encrypted; give a key without a password")

    chain, key = read_authorities(f"{prefix}-certfile", certfile), _read(f"{prefix}-keyfile", keyfile)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(Path(certfile).expanduser(), Path(keyfile).expanduser(), refuse_password)
    except ssl.SSLError as error:
        cause = f" ({error.reason})" if error.reason else ""
        raise SetupError(
            f"{prefix}-keyfile {keyfile} does not hold the private key of {certfile} in PEM form{cause}"
        ) from None
    return Identity(context, chain, key, authorities)


def _read(flag: str, path: str) -> bytes:
    try:
        # CA bundles may have non-ASCII comments, which `ssl` rejects.
        return decode_text(Path(path).expanduser().read_bytes()).encode("ascii", errors="ignore")
    except OSError as error:
        raise SetupError(f"cannot read {flag} {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{flag} {path} is not in PEM form") from None
