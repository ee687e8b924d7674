"""Care of the Python process, which has no part in the contract: a lock, and the garbage collector. It is private."""
