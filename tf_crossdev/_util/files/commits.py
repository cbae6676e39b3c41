"""Moves staged files into place, all at one instant.

The files lie in the subfolder `new` of their staging folder. One file takes one rename. Several
are switched through a symbolic link:

1. `old` gets hard links to the files that will be replaced, and the link `current` points at it.
2. Each target becomes a link to `current/<its name>`, which does not change what it reads as.
3. `current` is pointed at `new`. This rename is the commit.
4. The files are renamed over the links.

So after a kill at any step, a reader that knows nothing of this finds all old or all new files.
"""

import contextlib
import errno
import itertools
import os
import secrets
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from tf_crossdev._util.files import filesystem

PREFIX = ".saving-"  # Of all temporary names.
NEW, _OLD, _CURRENT, _TARGETS = "new", "old", "current", "targets"
# Holds the old files where there are no symbolic links. Nothing removes it after a kill.
SET_ASIDE = "previous"


def _require_writable(path: str | Path) -> None:
    """Raises the error that opening the file for writing would raise. A rename checks nothing."""
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", str(path))
        os.close(os.open(path, os.O_WRONLY))


def _names_under(folder: Path, *, of_folders: bool = False) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_dir() == of_folders)
    return sorted(path.relative_to(folder) for path in found)


def commit(staging: Path, folder: Path, on_ready: Callable[[], None]) -> None:
    """Moves the staged files into a local folder, durably. The folder's other files stay."""
    new = staging / NEW
    names, subfolders = _names_under(new), _names_under(new, of_folders=True)
    for name in names:
        _require_writable(folder / name)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(folder / name, new / name)
        filesystem.sync(new / name)
    for name in (*subfolders, Path()) if len(names) > 1 else ():
        filesystem.sync(new / name)
    on_ready()
    if not folder.exists():
        os.rename(new, folder)
        filesystem.sync(folder.parent)
        return
    for name in subfolders:
        (folder / name).mkdir(exist_ok=True)
    targets = {name: _resolve(folder / name) for name in names}
    if len(names) == 1:
        _move(new / names[0], targets[names[0]])
    elif _prepare_switch(staging, targets):
        _switch(staging, targets)
    else:
        _rename_one_by_one(str(staging), {str(name): str(x) for name, x in targets.items()})
    _sync_folders(targets)


def commit_remote(local: Path, staging: str, folder: str, on_ready: Callable[[], None]) -> None:
    """Uploads all files of a local folder before it changes any in the remote one."""
    names = [name.as_posix() for name in _names_under(local)]
    for name in names:
        filesystem.make_folders(os.path.dirname(copy := f"{staging}/{NEW}/{name}"))
        filesystem.gfile().copy(str(local / name), copy, overwrite=True)
    on_ready()
    for subfolder in _names_under(local, of_folders=True):
        filesystem.make_folders(f"{folder}/{subfolder.as_posix()}")
    _rename_one_by_one(staging, {name: os.path.join(folder, name) for name in names})


def replace_links(staging: Path) -> None:
    """Puts files in place of the links that a switch has left, however far it came."""
    entries = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # No switch has begun.
        entries = os.fsdecode((staging / _TARGETS).read_bytes()).split("\0")
    for name, relative in zip(entries[::2], entries[1::2], strict=False):
        target = Path(os.path.normpath(staging / relative))  # The folder may have been moved.
        if not (target.is_symlink() and _staging_of(target) == staging.name):
            continue
        try:
            _move(staging / _CURRENT / name, target)
        except FileNotFoundError:  # There was no old file, or another process has just moved it.
            if not target.exists():
                target.unlink(missing_ok=True)


def _staging_of(link: Path) -> str | None:
    """Returns the name of the staging folder, if a switch has made the link."""
    pairs = itertools.pairwise(Path(os.readlink(link)).parts)
    return next((a for a, b in pairs if a.startswith(PREFIX) and b == _CURRENT), None)


def _resolve(path: Path) -> Path:
    """Follows the user's links, but not one that a killed switch has left."""
    while path.is_symlink() and not _staging_of(path):
        path = path.parent / os.readlink(path)
    return path.parent.resolve() / path.name


def _prepare_switch(staging: Path, targets: dict[Path, Path]) -> bool:
    """Does step 1 of a switch. Returns False if the file system has no symbolic links."""
    try:
        os.symlink(_OLD, staging / _CURRENT)
    except OSError:
        return False
    (staging / _OLD).mkdir()
    for name, target in targets.items():
        if target.exists():
            (kept := staging / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(target.resolve(), kept)
            except OSError:
                shutil.copy2(target, kept)
                filesystem.sync(kept)
    entries = (f"{name}\0{os.path.relpath(x, staging)}" for name, x in targets.items())
    (staging / _TARGETS).write_bytes(os.fsencode("\0".join(entries)))
    for path in (staging / _TARGETS, staging / _OLD, staging):
        filesystem.sync(path)
    return True


def _switch(staging: Path, targets: dict[Path, Path]) -> None:
    for name, target in targets.items():
        _set_link(target, os.path.relpath(staging / _CURRENT / name, target.parent), staging)
    _sync_folders(targets)
    _set_link(staging / _CURRENT, NEW, staging)
    filesystem.sync(staging)
    replace_links(staging)


def _set_link(link: Path, at: str, staging: Path) -> None:
    os.symlink(at, staging / "link")
    _move(staging / "link", link)


def _move(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # The user's link leads to another file system.
            raise
        copy = target.with_name(PREFIX + secrets.token_hex(8))
        try:
            shutil.copy2(source, copy, follow_symlinks=False)
            if not copy.is_symlink():
                filesystem.sync(copy)
            os.replace(copy, target)
        finally:
            copy.unlink(missing_ok=True)
        source.unlink()


def _sync_folders(targets: dict[Path, Path]) -> None:
    for folder in {target.parent for target in targets.values()}:
        filesystem.sync(folder)


def _rename_one_by_one(staging: str, targets: dict[str, str]) -> None:
    """Commits without links: atomically if it replaces one file, and never mixing old and new."""
    replaced = [name for name, target in targets.items() if filesystem.exists(target)]
    with contextlib.ExitStack() as undo:
        for name in replaced if len(replaced) > 1 else ():
            filesystem.make_folders(os.path.dirname(aside := f"{staging}/{SET_ASIDE}/{name}"))
            filesystem.rename(targets[name], aside)
            undo.callback(filesystem.rename, aside, targets[name])
        # Last come the files that lead a reader to the others.
        for name in sorted(targets, key=lambda x: (x in replaced, -x.count("/"), ".index" in x)):
            filesystem.rename(f"{staging}/{NEW}/{name}", targets[name])
            if name not in replaced:
                undo.callback(filesystem.remove, targets[name])
        undo.pop_all()
    filesystem.remove(f"{staging}/{SET_ASIDE}")
