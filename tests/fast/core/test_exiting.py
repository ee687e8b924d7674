from tests.helpers import run_python

LATE_THREAD = """
import atexit, os, threading
from batchspec.fast.core.exiting import pause_at_exit

pause_at_exit()
ended = threading.Event()
atexit.register(ended.set)  # Handlers run in reverse, so this one comes before the pause.
threading.Thread(target=lambda: ended.wait() and os.write(1, b"finished"), daemon=True).start()
"""


def test_a_thread_that_needs_the_gil_as_the_script_ends_gets_to_finish():
    """As one of gloo's does, which frees the tensors of the last collective."""
    assert run_python("-c", LATE_THREAD).stdout == "finished"
