import pytest

from paceline_services.errors import SetupError
from paceline_services.network.tls import mutual_identity, public_identity
from paceline_services.settings import ServerSettings
from tests.services.certificates import Authority


def test_files_that_cannot_work_are_refused_with_their_flag(tmp_path):
    authority = Authority(tmp_path)
    (certfile, keyfile), (_, other_key) = authority.issue("a"), authority.issue("b")
    for files, problem in [
        ((None, keyfile), "--ssl-keyfile needs --ssl-certfile"),
        (("missing", keyfile), "cannot read --ssl-certfile"),
        ((keyfile, certfile), "--ssl-certfile .* holds no certificate"),
        ((certfile, other_key), "--ssl-keyfile .* does not hold the private key"),
        ((certfile, None), "--ssl-keyfile .* does not hold the private key"),
    ]:
        with pytest.raises(SetupError, match=problem):
            public_identity(*files)
    with pytest.raises(SetupError, match="needs all of"):
        mutual_identity(ServerSettings(mtls_certfile=certfile, mtls_keyfile=keyfile))
