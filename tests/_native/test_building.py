"""Gloo's source comes from wherever pip is told to look, or the build fails and says why."""

import base64
import contextlib
import functools
import hashlib
import http.server
import os
import shutil
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ARCHIVE, CONTENT = "horovod-0.28.1.tar.gz", b"a stand-in for the archive"
PASSWORD = "sesame"
DOWNLOAD = f"""
import sys, fetch_gloo
fetch_gloo.SHA256 = {hashlib.sha256(CONTENT).hexdigest()!r}
try:
    sys.stdout.buffer.write(fetch_gloo.download())
except fetch_gloo.FetchError as error:
    sys.exit(str(error))
"""


class PrivateIndex(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        expected = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if self.headers.get("Authorization") == f"Basic {expected}":
            return super().do_GET()
        self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """An index that needs a password and has its own certificate, and folders for find-links."""
    folder = tmp_path_factory.mktemp("index")
    for name, content in (("simple/horovod", CONTENT), ("forged", b"something else")):
        (folder / name).mkdir(parents=True)
        (folder / name / ARCHIVE).write_bytes(content)
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=index -days 2 -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    handler = functools.partial(PrivateIndex, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, contextlib.ExitStack() as end:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        end.callback(server.shutdown)
        host = f"127.0.0.1:{server.server_port}"
        yield {"folder": folder, "cert": cert, "host": host, "login": f"me:{PASSWORD}@{host}"}


def run(arguments, settings, folder, cwd=ROOT, **variables):
    """Runs Python with a pip.conf of `settings`, which leaves pip no other place to look."""
    blank = f"[global]\nindex-url = {folder.as_uri()}\nextra-index-url =\nfind-links =\nretries = 0"
    (folder / "pip.conf").write_text(f"{blank}\n[install]\n{settings}\n")
    environment = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
    environment |= {"PIP_CONFIG_FILE": folder / "pip.conf", **variables}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    "settings",
    [
        "index-url = https://{login}/simple\ncert = {cert}\nonly-binary = :all:",
        "extra-index-url = https://{login}/simple\ntrusted-host = {host}",
        "no-index = true\nfind-links = {folder}/forged {folder}/simple/horovod",
    ],
    ids=["index", "extra index", "offline"],
)
def test_the_archive_comes_from_the_places_in_pip_conf(places, settings, tmp_path):
    result = run(["-c", DOWNLOAD], settings.format(**places), tmp_path)
    assert result.stdout == CONTENT.decode(), result.stderr


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("index-url = https://{login}/simple", "CERTIFICATE_VERIFY_FAILED"),
        ("index-url = https://you:sesame@{host}/simple\ncert = {cert}", "401"),
        ("no-index = true\nfind-links = {folder}/forged", "has another checksum"),
    ],
    ids=["certificate", "password", "checksum"],
)
def test_a_failure_says_why_and_what_to_do_but_not_the_password(places, settings, reason, tmp_path):
    result = run(["-c", DOWNLOAD], settings.format(**places), tmp_path)
    assert result.returncode == 1 and reason in result.stderr and "PIP_FIND_LINKS" in result.stderr
    assert PASSWORD not in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has native libraries")
@pytest.mark.parametrize("lacks", ["Gloo's source", "a working compiler"])
def test_a_library_that_cannot_be_built_fails_the_build(lacks, tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    pytest.importorskip("nanobind")
    for name in ("setup.py", "fetch_gloo.py"):
        shutil.copy(ROOT / name, tmp_path)
    native = Path("tf_crossdev", "_native")
    shutil.copytree(ROOT / native, tmp_path / native, ignore=shutil.ignore_patterns("*.so"))
    if lacks == "a working compiler":
        (tmp_path / "build/include/gloo").mkdir(parents=True)
        (tmp_path / "build/include/gloo/config.h").touch()
    result = run(["setup.py", "build_ext"], "no-index = true", tmp_path, tmp_path, CXX="false")
    words = "needs Gloo's source" if lacks == "Gloo's source" else "cannot be built with `false`"
    assert result.returncode == 1 and words in result.stderr, result.stderr
