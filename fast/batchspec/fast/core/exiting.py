"""Letting a rank end without an abort."""

import atexit
import time
from functools import cache

_PAUSE_SECONDS = 0.25


@cache
def pause_at_exit() -> None:
    """Have this process wait a moment before Python shuts down, so that gloo's threads can finish.

    A gloo thread frees a collective's tensors after the caller has gone on, and needs the GIL for that. If Python
    shuts down while it waits, the process aborts with "terminate called without an active exception". torch has no
    call that waits for those threads: ``destroy_process_group`` leaves them running while a model holds the group.
    """
    atexit.register(time.sleep, _PAUSE_SECONDS)
