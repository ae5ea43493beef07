import shutil

import pytest

from rcnn_runtime.errors import SourceError
from rcnn_runtime.streams import Stream
from rcnn_runtime.streams.tls import TlsVerifier
from tests.runtime.streams.fixtures import (
    PASSWORD,
    USER,
    FakeDetector,
    MjpegServer,
    RtspServer,
    create_certificate,
    find_free_port,
)

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on PATH")


def read_first_result(address, **options):
    with Stream(FakeDetector(), address, **options) as stream:
        return next(stream)


@pytest.fixture(params=["https", "rtsps"])
def camera(request, tmp_path, clip):
    """Its address and its certificate, which as from a factory does not name that address."""
    self_signed = create_certificate(tmp_path / "own.pem", "IP Camera")
    if request.param == "https":
        with MjpegServer(certificate=self_signed) as server:
            yield server.url("locked", PASSWORD), self_signed
        return
    if not shutil.which("mediamtx"):
        pytest.skip("needs mediamtx on PATH")
    with RtspServer(tmp_path, self_signed) as server:
        server.publish("locked/a", clip)
        yield f"rtsps://{USER}:{PASSWORD}@127.0.0.1:{server.tls_port}/locked/a", self_signed


def test_only_a_trusted_certificate_is_accepted(camera, tmp_path, monkeypatch):
    address, self_signed = camera
    other = create_certificate(tmp_path / "other.pem", "IP Camera")
    for trust in (None, other):
        with pytest.raises(SourceError, match=r"certificate is not trusted \(self.signed.*--trust") as raised:
            read_first_result(address, trust=trust)
        assert "s3cr" not in str(raised.value)
    (both := tmp_path / "both.pem").write_text(other.read_text() + self_signed.read_text(), newline="\r\n")
    assert read_first_result(address, trust=both).frame.shape == (96, 160, 3)
    # The connection that carries the password is checked itself, and not only the trial before it.
    monkeypatch.setattr(TlsVerifier, "_verify_handshake", lambda *_: {})
    with pytest.raises(SourceError, match="cannot reach"):
        read_first_result(address)


def test_a_ca_is_trusted_only_for_the_names_in_a_certificate(tmp_path, monkeypatch):
    authority = create_certificate(tmp_path / "authority.pem", "Authority")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    signed = ["-CA", authority, "-CAkey", f"{authority}.key", "-addext"]
    matching = create_certificate(tmp_path / "right.pem", "a", *signed, "subjectAltName=IP:127.0.0.1")
    mismatching = create_certificate(tmp_path / "wrong.pem", "a", *signed, "subjectAltName=DNS:door.invalid")
    with MjpegServer(certificate=matching) as server:
        assert read_first_result(server.url()).live
    with MjpegServer(certificate=mismatching) as server:
        with pytest.raises(SourceError, match="mismatch"):
            read_first_result(server.url())
        assert not server.requests
        monkeypatch.delenv("SSL_CERT_FILE")
        assert read_first_result(server.url(), trust=mismatching).live


def test_a_redirect_is_checked_too(tmp_path, mjpeg):
    with MjpegServer(certificate=create_certificate(tmp_path / "own.pem", "a")) as server:
        with pytest.raises(SourceError, match="cannot reach"):
            read_first_result(mjpeg.url(f"to/{server.url()}"))
        assert mjpeg.requests and not server.requests


def test_a_playlist_opens_no_other_address(mjpeg):
    with pytest.raises(SourceError):
        read_first_result(mjpeg.url("list.m3u8"))
    assert mjpeg.requests == 1


def test_tls_errors_are_explained(tmp_path, mjpeg, clip):
    for address, trust, message in [
        (mjpeg.url(), tmp_path / "absent.pem", "absent.pem: No such file"),
        (mjpeg.url(), clip, "expected certificates as PEM"),
        (mjpeg.url().replace("http", "https"), None, "no TLS connection|no answer in"),
        (f"rtsps://127.0.0.1:{find_free_port()}/", None, "cannot reach the camera: Connection refused"),
        ("rtsps://127.0.0.1:port/", None, "no valid host and port"),
    ]:
        with pytest.raises(SourceError, match=message):
            read_first_result(address, trust=trust, timeout=1)
