"""Fetching objects in the background, before they are needed."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Semaphore, Thread

from batchspec.data.remote.cache import Cache, Cacheable
from batchspec.spec import BatchSpecError

_DOWNLOADS = 4
_ASK_AGAIN_SECONDS = 10


class FetchAhead:
    """It never waits and never fails. Whoever needs an object that did not come fetches it, and gets the error."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._process = cache, os.getpid()
        self._slots = Semaphore(_DOWNLOADS)
        self._due: dict[int, float] = {}

    def __reduce__(self) -> tuple[type["FetchAhead"], tuple[Cache]]:
        return FetchAhead, (self._cache,)

    def request(self, numbers: Iterable[int], describe: Callable[[int], Cacheable]) -> None:
        """Begin to fetch the objects with these numbers, but for those that were asked for just now."""
        if self._process != os.getpid():  # A fork leaves the threads behind.
            vars(self).update(vars(FetchAhead(self._cache)))
        now = time.monotonic()
        for number in numbers:
            if now < self._due.get(number, 0):
                continue
            self._due[number], wanted = now + _ASK_AGAIN_SECONDS, describe(number)
            if not self._cache.path_of(wanted).exists():
                self._due[number] = float("inf")
                # A pool's threads would keep the process from ending until its queue is empty.
                Thread(target=self._fetch, args=(number, wanted), daemon=True).start()

    def _fetch(self, number: int, wanted: Cacheable) -> None:
        with self._slots, suppress(BatchSpecError):
            self._cache.fetch_if_room(wanted)
        self._due[number] = time.monotonic() + _ASK_AGAIN_SECONDS
