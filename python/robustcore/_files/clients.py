"""Who the clients are, from the paths that the caller lists."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from robustcore._files import folders
from robustcore._files.base import BadFileError, blame_file
from robustcore._outcomes import Rejection
from robustcore._text import quote

StrPath: TypeAlias = str | os.PathLike[str]
#: A path a client, or a mapping from client id to a path or, for a silent client, ``None``.
Paths: TypeAlias = Iterable[StrPath] | Mapping[Any, StrPath | None]
#: Each client's path, or why it has none to read.
Clients: TypeAlias = dict[Any, str | Rejection | None]

# Linux's own limit on a chain of links.
_MAX_LINKS = 40


def is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def check_exists(path: str) -> None:
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"{path!r} does not exist") from None


def list_clients(paths: Paths, own: Iterable[StrPath] = ()) -> Clients:
    """Raise for the caller's mistakes. A link is its client's doing, and costs that client alone.

    ``own`` are the coordinator's files, such as the output, which no client may stand in for.
    """
    if isinstance(paths, (str, bytes)) or not isinstance(paths, Iterable):
        raise TypeError(f"paths must be a list with one path a client, got {quote(paths)}")
    pairs = (
        paths.items() if isinstance(paths, Mapping) else ((p, p) for p in map(os.fsdecode, paths))
    )
    clients: Clients = {}
    listed: dict[Any, str] = {}
    for client, given in pairs:
        if given is None or isinstance(given, Rejection):
            clients[client] = given
            continue
        check_exists(path := os.fsdecode(given))
        _note_once(listed, _identity(Path(path)), path)
        clients[client] = path
    if not clients:
        raise ValueError("no paths were given")
    return clients | _stolen_links(clients, own)


def _note_once(listed: dict[Any, str], identity: Any, path: str) -> None:
    if identity in listed:
        alias = "" if listed[identity] == path else f", the first time as {listed[identity]!r}"
        raise ValueError(f"{path!r} is listed twice{alias}")
    listed[identity] = path


def _identity(path: Path) -> tuple[int, int, str]:
    """Equal for two ways to write one path. A link is a path of its own."""
    path = Path(os.path.realpath(path.parent), path.name)
    status = None
    # The client may be changing its files just now.
    with suppress(BadFileError), blame_file("cannot be read"):
        status = path.lstat()
        if path.is_dir() and not path.is_symlink():
            status = (path := folders.model_file(path.resolve())).lstat()
    # The inode tells whether letter case matters here. The name keeps hard links apart, as tools
    # make those of separate files that happen to be equal.
    if status is None:
        return 0, 0, str(path)
    return status.st_dev, status.st_ino, str(path).casefold()


def _stolen_links(clients: Clients, own: Iterable[StrPath]) -> Clients:
    """Rejections for links to what is another client's, or the coordinator's."""
    paths = {client: path for client, path in clients.items() if isinstance(path, str)}
    links = [client for client, path in paths.items() if os.path.islink(path.rstrip(os.sep))]
    if not links:
        return {}
    owners = {os.path.realpath(paths[c]): f"client {quote(c)}" for c in paths.keys() - links}
    # Where most paths are links, the caller laid them, and is told if one leads to the output.
    is_arranged = 2 * len(links) > len(paths)
    reserved = [] if is_arranged else [Path(os.path.realpath(path)) for path in own]
    rejected: Clients = {}
    for client in sorted(links, key=lambda client: _chain_length(paths[client])):
        target = Path(os.path.realpath(paths[client]))
        owner = next(filter(None, map(owners.get, map(str, [target, *target.parents]))), None)
        if any(path.is_relative_to(target) for path in reserved):
            owner = "the coordinator"
        if owner is not None:
            rejected[client] = Rejection("unreadable", f"is a link to the files of {owner}")
        elif target.is_file() or target.is_dir():
            owners[str(target)] = f"client {quote(client)}"
    return rejected


def _chain_length(path: str) -> int:
    """Of two links to one file, the one that goes through the other is the copy."""
    for length in range(_MAX_LINKS):
        try:
            path = os.path.join(os.path.dirname(path), os.readlink(path))
        except OSError:
            return length
    return _MAX_LINKS
