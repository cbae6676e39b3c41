"""Moves the files of a draft into place, all at one instant.

A draft's files lie in the folder `new` of its scratch folder. One file takes one rename. Several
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

NEW, _OLD, _CURRENT = "new", "old", "current"
# For the old files of a set, where there are no links. Nothing removes it after a kill.
SET_ASIDE = "previous"


def require_writable(path: str | Path) -> None:
    """Raises what opening the file to write would, since a rename would not mind."""
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", str(path))
        os.close(os.open(path, os.O_WRONLY))


def names_under(folder: Path, *, of_folders: bool = False) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_dir() == of_folders)
    return sorted(path.relative_to(folder) for path in found)


def commit(scratch: Path, folder: Path, when_ready: Callable[[], None]) -> None:
    """Gives a local folder the files of the draft, durably. Its other files stay."""
    new = scratch / NEW
    names, inner = names_under(new), names_under(new, of_folders=True)
    for name in names:
        require_writable(folder / name)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(folder / name, new / name)
        filesystem.sync(new / name)
    for name in (*inner, Path()) if len(names) > 1 else ():
        filesystem.sync(new / name)
    when_ready()
    if not folder.exists():
        os.rename(new, folder)
        filesystem.sync(folder.parent)
        return
    for name in inner:
        (folder / name).mkdir(exist_ok=True)
    targets = {name: _target(folder / name) for name in names}
    if len(names) == 1:
        _move(new / names[0], targets[names[0]])
    elif _prepare_switch(scratch, targets):
        _switch(scratch, targets)
    else:
        _rename_in_turn(str(scratch), {str(name): str(x) for name, x in targets.items()})
    _sync_folders(targets)


def commit_remote(written: Path, scratch: str, folder: str, when_ready: Callable[[], None]) -> None:
    """Uploads all files of a local folder before it changes any in the remote one."""
    names = [name.as_posix() for name in names_under(written)]
    for name in names:
        filesystem.make_folders(os.path.dirname(copy := f"{scratch}/{NEW}/{name}"))
        filesystem.gfile().copy(str(written / name), copy, overwrite=True)
    when_ready()
    for inner in names_under(written, of_folders=True):
        filesystem.make_folders(f"{folder}/{inner.as_posix()}")
    _rename_in_turn(scratch, {name: os.path.join(folder, name) for name in names})


def settle(scratch: Path) -> None:
    """Puts files in place of the links that a switch has left, however far it came."""
    if not (scratch / _CURRENT).is_symlink():
        return
    for name, target in _switched(scratch):
        if not (target.is_symlink() and _leads_into(target) == scratch.name):
            continue
        try:
            _move(scratch / _CURRENT / name, target)
        except FileNotFoundError:  # There was no old file, or another process has just moved it.
            if not target.exists():
                target.unlink(missing_ok=True)


def _switched(scratch: Path) -> list[tuple[Path, Path]]:
    """The names and targets of the switch. They are relative, so the folder may have moved."""
    with contextlib.suppress(FileNotFoundError):
        words = os.fsdecode((scratch / "targets").read_bytes()).split("\0")
        pairs = zip(words[::2], words[1::2], strict=False)
        return [(Path(name), Path(os.path.normpath(scratch / path))) for name, path in pairs]
    return []


def _leads_into(link: Path) -> str | None:
    """The name of the scratch folder, if the link is one of a switch."""
    parts = Path(os.readlink(link)).parts
    pairs = itertools.pairwise(parts)
    return next((a for a, b in pairs if a.startswith(".saving-") and b == _CURRENT), None)


def _target(path: Path) -> Path:
    """Follows the user's links, but not one that a killed switch has left."""
    while path.is_symlink() and not _leads_into(path):
        path = path.parent / os.readlink(path)
    return path.parent.resolve() / path.name


def _prepare_switch(scratch: Path, targets: dict[Path, Path]) -> bool:
    """Returns whether the file system has the symbolic links for it."""
    try:
        os.symlink(_OLD, scratch / _CURRENT)
    except OSError:
        return False
    (scratch / _OLD).mkdir()
    for name, target in targets.items():
        if target.exists():
            (kept := scratch / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(target.resolve(), kept)
            except OSError:
                shutil.copy2(target, kept)
                filesystem.sync(kept)
    words = (f"{name}\0{os.path.relpath(x, scratch)}" for name, x in targets.items())
    (scratch / "targets").write_bytes(os.fsencode("\0".join(words)))
    for path in (scratch / "targets", scratch / _OLD, scratch):
        filesystem.sync(path)
    return True


def _switch(scratch: Path, targets: dict[Path, Path]) -> None:
    for name, target in targets.items():
        _point(target, os.path.relpath(scratch / _CURRENT / name, target.parent), scratch)
    _sync_folders(targets)
    _point(scratch / _CURRENT, NEW, scratch)
    filesystem.sync(scratch)
    settle(scratch)


def _point(link: Path, at: str, scratch: Path) -> None:
    os.symlink(at, scratch / "link")
    _move(scratch / "link", link)


def _move(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # The user's link leads to another file system.
            raise
        copy = target.with_name(f".saving-{secrets.token_hex(8)}")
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


def _rename_in_turn(scratch: str, targets: dict[str, str]) -> None:
    """Is atomic if at most one file is replaced. Otherwise it never mixes old and new files."""
    replaced = [name for name, target in targets.items() if filesystem.exists(target)]
    with contextlib.ExitStack() as undo:
        for name in replaced if len(replaced) > 1 else ():
            filesystem.make_folders(os.path.dirname(aside := f"{scratch}/{SET_ASIDE}/{name}"))
            filesystem.rename(targets[name], aside)
            undo.callback(filesystem.rename, aside, targets[name])
        # Last come the files that lead a reader to the others.
        for name in sorted(targets, key=lambda x: (x in replaced, -x.count("/"), ".index" in x)):
            filesystem.rename(f"{scratch}/{NEW}/{name}", targets[name])
            if name not in replaced:
                undo.callback(filesystem.remove, targets[name])
        undo.pop_all()
    filesystem.remove(f"{scratch}/{SET_ASIDE}")
