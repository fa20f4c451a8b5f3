"""A certificate authority for one test, with a certificate for a loopback server and one for its client."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Identity(NamedTuple):
    certificate: Path
    key: Path


class Certificates:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self.authority = self._issue("authority", None, "basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign")
        leaf = "basicConstraints=critical,CA:FALSE"
        self.server = self._issue(
            "server", self.authority, leaf, "extendedKeyUsage=serverAuth", "subjectAltName=IP:127.0.0.1"
        )
        self.client = self._issue("client", self.authority, leaf, "extendedKeyUsage=clientAuth")

    def _issue(self, name: str, issuer: Identity | None, *extensions: str) -> Identity:
        issued = Identity(self._folder / f"{name}.pem", self._folder / f"{name}.key")
        command: list[str | Path] = ["openssl", "req", "-x509", "-days", "2", "-subj", f"/CN={name}", "-noenc"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-out", issued.certificate, "-keyout", issued.key]
        if issuer:
            command += ["-CA", issuer.certificate, "-CAkey", issuer.key]
        for extension in extensions:
            command += ["-addext", extension]
        subprocess.run(command, check=True, capture_output=True)
        return issued
