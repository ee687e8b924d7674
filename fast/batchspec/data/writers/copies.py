"""Small files at a URL, for code that reads and writes only local ones."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import overload

from batchspec.data.remote.urls import Location, Url
from batchspec.spec import BatchSpecError, InputError


@overload
def local_copy(place: Location, names: Sequence[str] = ()) -> AbstractContextManager[Path]: ...
@overload
def local_copy(place: None) -> AbstractContextManager[None]: ...
def local_copy(place: "Location | None", names: Sequence[str] = ()) -> AbstractContextManager[Path | None]:
    """A path for a file, or for a folder of the files with these `names`. What the block changes there is sent back."""
    return _copied(place, names) if isinstance(place, Url) else nullcontext(place)


@contextmanager
def _copied(url: Url, names: Sequence[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="batchspec-") as folder:
        copy = Path(folder, url.name)
        urls = {copy / name: url / name for name in names} or {copy: url}
        earlier = {path: each.read() for path, each in urls.items()}
        for path, content in earlier.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is not None:
                path.write_bytes(content)
        try:
            yield copy
        except (BatchSpecError, OSError) as error:
            if str(copy) not in str(error):
                raise
            raise InputError(str(error).replace(str(copy), str(url))) from None
        for path, content in earlier.items():
            if path.exists() and path.read_bytes() != content:
                urls[path].upload(path)
