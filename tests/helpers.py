"""Small tools that several test modules use."""

import json
import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).parent.parent


def numbered(lengths, first=1):
    """Documents of these lengths, in which no token repeats."""
    return [list(range(start, start + n)) for start, n in zip(accumulate(lengths, initial=first), lengths)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_python(*arguments, env=None, check=True, **options):
    """Run a fresh interpreter that sees the checkout."""
    roots = os.pathsep.join(str(ROOT / root) for root in ("spec", "reference", "fast", "."))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": roots, **(env or {})},
        capture_output=True,
        text=True,
        timeout=540,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
