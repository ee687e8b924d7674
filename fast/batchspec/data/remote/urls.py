"""A file or a folder at a URL. Every call to fsspec is here, and every error of one names the object."""

import errno
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from batchspec.fast.core.threads import map_ahead
from batchspec.spec import InputError, OptionError

Item = TypeVar("Item")
Result = TypeVar("Result")
StorageOptions: TypeAlias = Mapping[str, Any]
Location: TypeAlias = "Path | Url"

_PAUSES = (0.2, 1.0, 4.0)  # The seconds between attempts. A driver may also retry inside each.
_TRANSFERS = 8
# One letter is a drive of Windows, and fsspec chains its schemes with ::.
_SCHEME = re.compile(r"((?:[a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+):(/+)", re.IGNORECASE)
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified", "created")
"""What the drivers call the fact that changes when an object is written again."""


class CorruptTransfer(Exception):
    """The bytes that arrived are not the object's. Another attempt may bring them."""


def locate(given: "str | os.PathLike[str] | Url", options: StorageOptions | None = None) -> Location:
    """What the user names, as a local path or a URL."""
    if isinstance(given, Url):
        return given
    text = os.fspath(given)
    if (scheme := _SCHEME.match(text)) is None:
        return Path(text)
    rest = text[scheme.end(1) :]
    if scheme[2] == "/":  # The system would take the scheme for a folder here.
        raise OptionError(f"{text} is a URL with only one slash. Write {scheme[1]}:/{rest[1:]}, as a string.")
    address, shown = scheme[1].lower() + rest, re.sub(r"(?<=://)([^/@:]*):[^/]*@", r"\1@", text)
    if address.startswith(("http://", "https://")):
        shown = shown.partition("?")[0]  # A query may hold a signature.
    if not isinstance(options, Mapping | None):
        raise OptionError(f"storage_options is a {type(options).__name__}. Give a dict.")
    url = Url(shown.rstrip("/"), "", address, _options_for(address, options or {}))
    path = url.connect()[1]
    return Path(path) if address.startswith("file://") else replace(url, path=path.rstrip("/"))


def _options_for(address: str, options: StorageOptions) -> dict[str, Any]:
    """Options may be given for each protocol under its name, as fsspec does in a chain."""
    from fsspec import available_protocols

    own = {re.split("://", link)[0] for link in address.split("::")}
    others = set(available_protocols()) - own
    return {key: value for key, value in options.items() if not (key in others and isinstance(value, dict))}


@dataclass(frozen=True)
class Url:
    """A place on a file system of fsspec. It pickles, and each process connects for itself.

    Attributes:
        shown: What messages and manifests call it. It holds no password.
        path: Its path on that file system.
        address: The URL that the user gave, which names the file system.
    """

    shown: str
    path: str = field(repr=False)
    address: str = field(repr=False)
    options: dict[str, Any] = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> "Url":
        return replace(self, shown=f"{self.shown}/{name}", path=f"{self.path}/{name}")

    @property
    def parent(self) -> "Url":
        return replace(self, shown=posixpath.dirname(self.shown), path=posixpath.dirname(self.path))

    @property
    def name(self) -> str:
        return posixpath.basename(self.shown.partition("://")[2].partition("::")[0])

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    def holds(self, other: "Url") -> bool:
        return f"{other.shown}/".startswith(f"{self.shown}/")

    def connect(self) -> tuple[Any, str]:
        """The file system, which fsspec keeps for each process, and the address's path on it."""
        from fsspec.core import url_to_fs

        try:
            system, path = url_to_fs(self.address, **self.options)
        except ImportError as error:
            raise OptionError(f"{self} needs a driver for fsspec that is not installed. {error}.") from None
        except Exception as error:  # Each driver has errors of its own.
            raise OptionError(f"{self} cannot be opened: {_words(error)}. {_CHECK}") from None
        return system, path

    def attempt(self, verb: str, call: Callable[[Any], Result]) -> Result:
        """Call with the file system, again after a failure that may pass. A missing object is left to the caller."""
        pauses = iter(_PAUSES)
        while True:
            system = self.connect()[0]
            try:
                system.invalidate_cache()
                return call(system)
            except (FileNotFoundError, InputError):
                raise
            except Exception as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise  # That is the local disk.
                is_lasting = isinstance(error, PermissionError | NotImplementedError | TypeError)
                if is_lasting or (pause := next(pauses, None)) is None:
                    raise InputError(f"{self} cannot be {verb}: {_words(error)}. {_CHECK}") from None
            time.sleep(pause)

    def file(self) -> "RemoteFile | None":
        """The object at this URL, if there is one."""
        with suppress(FileNotFoundError):
            details = self.attempt("read", lambda system: system.info(self.path))
            if details["type"] == "file":
                return _remote_file(self, details)
        return None

    def files(self) -> dict[str, "RemoteFile"]:
        """Every object under this URL, by its path from here."""
        try:
            found = self.attempt("listed", lambda system: system.find(self.path, detail=True))
        except FileNotFoundError:
            return {}
        top, files = f"{self.path}/".lstrip("/"), {}
        for path, details in found.items():
            name = path.lstrip("/").removeprefix(top)
            if path.lstrip("/").startswith(top) and details["type"] == "file" and not path.endswith("/"):
                file = _remote_file(self / name, details)
                files[name] = file if file.size is not None else file.url.file() or file  # As over HTTP.
        return files

    def read(self, start: int | None = None) -> bytes | None:
        """A small object, or the end of one. None if it is missing."""
        try:
            return bytes(self.attempt("read", lambda system: system.cat_file(self.path, start=start)))
        except FileNotFoundError:
            return None

    def download(self, local: Path, check: Callable[[Path], None]) -> None:
        """`check` raises `CorruptTransfer` to have it fetched again."""

        def fetch(system: Any) -> None:
            system.get_file(self.path, str(local))
            check(local)

        try:
            self.attempt("read", fetch)
        except FileNotFoundError:
            raise InputError(
                f"{self} is gone since it was listed. Put it back, or read the data again."
            ) from None

    def upload(self, local: Path) -> None:
        def send(system: Any) -> None:
            if not system.async_impl:  # Those are object stores, where this would make a bucket.
                system.makedirs(posixpath.dirname(self.path), exist_ok=True)
            system.put_file(str(local), self.path)

        try:
            self.attempt("written", send)
        except FileNotFoundError as error:
            raise InputError(f"{self} cannot be written: {_words(error)}. {_CHECK}") from None

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.attempt("removed", lambda system: system.rm_file(self.path))


_CHECK = "Check the URL, the connection and --storage-options (storage_options, in Python)."


def _words(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


class RemoteFile(NamedTuple):
    """An object as it was listed. A server may tell neither its `size` nor its `version`."""

    url: Url
    size: int | None
    version: str | None

    def download(self, local: Path) -> None:
        """Refuse an object that is no longer this one."""

        def check(arrived: Path) -> None:
            if self.url.file() != self:
                raise InputError(
                    f"{self.url} has changed since it was listed. Let whatever writes it finish, and read it again."
                )
            if self.size not in (None, size := arrived.stat().st_size):
                raise CorruptTransfer(f"{size:,} of its {self.size:,} bytes arrived")

        self.url.download(local, check)


def _remote_file(url: Url, details: Mapping[str, Any]) -> RemoteFile:
    version = next((details[key] for key in _VERSIONS if details.get(key)), None)
    if isinstance(version, datetime):  # A driver's listing may give the same time as a number.
        version = version.timestamp()
    return RemoteFile(url, details.get("size"), None if version is None else str(version).strip('"'))


def transfer(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """``map``, with several objects on their way at once."""
    return list(map_ahead(function, items, 4 * _TRANSFERS, _TRANSFERS))
