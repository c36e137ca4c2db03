"""A certificate authority for one test, and files with what it has signed."""

import grpc
import trustme


class Authority:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder, self._ca = folder, trustme.CA()
        self.file = str(folder / "ca.pem")
        self._ca.cert_pem.write_to_path(self.file)
        self.trusting = grpc.ssl_channel_credentials(self._ca.cert_pem.bytes())

    def issue(self, name):
        """The paths of a certificate for `name`, and of its key."""
        issued = self._ca.issue_cert(name)
        certfile, keyfile = str(self._folder / f"{name}.crt"), str(self._folder / f"{name}.key")
        issued.cert_chain_pems[0].write_to_path(certfile)
        issued.private_key_pem.write_to_path(keyfile)
        return certfile, keyfile

    def mutual(self, name):
        """As fields of ServerSettings."""
        certfile, keyfile = self.issue(name)
        return {"mtls_certfile": certfile, "mtls_keyfile": keyfile, "mtls_ca_certs": self.file}
