"""The lock under which threads add to a collator's ledger, or read it."""

import os
from threading import RLock

COUNTING = RLock()
"""It is held only for a few sums. One lock serves all collators, so that they still pickle."""

if hasattr(os, "register_at_fork"):  # Or a forked worker could wait for a thread that it does not have.
    os.register_at_fork(
        before=COUNTING.acquire, after_in_parent=COUNTING.release, after_in_child=COUNTING.release
    )
