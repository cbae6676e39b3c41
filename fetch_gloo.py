"""Unpacks Gloo's source into the folder that the argument names. setup.py runs it.

Gloo has no release of its own on PyPI, but Horovod's source archive holds a commit of it. pip's own
finder and session get that archive, so all of pip's settings apply: indexes, links, certificates,
proxies and credentials. `pip download` will not do, since it would run Horovod's setup.py. These
classes are private to pip, so pyproject.toml limits its version for the build.
"""

import hashlib
import io
import logging
import re
import shutil
import sys
import tarfile
from pathlib import Path, PurePosixPath

PROJECT, ARCHIVE = "horovod", "horovod-0.28.1.tar.gz"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
SOURCE = "horovod-0.28.1/third_party/gloo/gloo"


class FetchError(Exception):
    pass


class _Failures(logging.Handler):
    """Collects why pip skipped a place, which it only logs. It has hidden passwords already."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno >= logging.WARNING or text.startswith("Could not fetch URL"):
            self.lines.append(text)


def download() -> bytes:
    """Returns the archive from the first of pip's sources that has it with the right checksum."""
    from pip._internal.commands import create_command
    from pip._internal.utils.misc import redact_auth_from_url

    failures, logger = _Failures(), logging.getLogger("pip")
    logger.addHandler(failures)
    logger.setLevel(logging.DEBUG)
    command = create_command("install")
    options, _ = command.parse_args(["--no-input", "--no-cache-dir", "--no-binary", PROJECT])
    with command.main_context():
        session = command.get_default_session(options)
        session.auth.prompting = False
        finder = command._build_package_finder(options, session)
        links = [x.link for x in finder.find_all_candidates(PROJECT) if x.link.filename == ARCHIVE]
        for link in links:
            try:
                # Without decoding, since some servers call a .tar.gz file gzip-encoded.
                url, plain = link.url_without_fragment, {"Accept-Encoding": "identity"}
                response = session.get(url, headers=plain, stream=True)
                content = response.raw.read() if response.ok else None
            except Exception as error:  # The next place may still have it.
                why = f"cannot be read ({type(error).__name__})"
            else:
                if content is not None and hashlib.sha256(content).hexdigest() == SHA256:
                    return content
                why = "has another checksum" if response.ok else f"gives {response.status_code}"
            failures.lines.append(f"{redact_auth_from_url(url)} {why}")
        places = [redact_auth_from_url(x) for x in [*finder.index_urls, *finder.find_links]]
    reasons = "".join(f"\n  {line}" for line in dict.fromkeys(failures.lines))
    raise FetchError(
        f"tf_crossdev needs Gloo's source, which is in {ARCHIVE}, and could not get that from "
        f"pip's sources ({', '.join(places) or 'there are none'}).{reasons}\n"
        "A build does not see the options on pip's command line: name your index in pip.conf or "
        f"in PIP_INDEX_URL. Offline, put {ARCHIVE} from PyPI into a folder and name that in "
        "PIP_FIND_LINKS; or install a wheel that `make wheel` has built on another machine."
    )


def unpack(archive: bytes, target: Path) -> None:
    """Writes the sources, and last the config.h that Gloo's CMake would, for TCP alone."""
    shutil.rmtree(target, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            name = PurePosixPath(member.name)
            if name.is_relative_to(SOURCE) and member.isfile():
                path = target / name.relative_to(SOURCE)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(files.extractfile(member).read())
    config = re.sub(r"@\w+@", "0", (target / "config.h.in").read_text())
    config = re.sub(r"#cmakedefine01 (\w+_TCP)\b", r"#define \1 1", config)
    (target / "config.h").write_text(re.sub(r"#cmakedefine01 (\w+)", r"#define \1 0", config))


if __name__ == "__main__":
    try:
        unpack(download(), Path(sys.argv[1]))
    except FetchError as error:
        sys.exit(str(error))
