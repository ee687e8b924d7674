"""Measures each speed target beside its peer, in one run, after checking that their outputs are equal."""

import argparse
import importlib
import os
import platform
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

HERE = Path(__file__).parent
MODULES = {
    path.stem.removeprefix("bench_"): ".".join(path.relative_to(HERE).with_suffix("").parts)
    for path in HERE.rglob("bench_*.py")
}
GROUPS = sorted(MODULES)

parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; or GROUP.FUNCTION. Default: all")
parser.add_argument(
    "--lengths", type=Path, help="a folder of JSON histograms, each with 'lengths' and 'counts'"
)
parser.add_argument("--instructions", type=Path, help="a file of short chats")
parser.add_argument("--pairs", type=Path, help="a file of preference pairs")
parser.add_argument(
    "--runs", type=Path, help="tokenized agent runs, with a document for each answer, for trees"
)

if __name__ == "__main__":
    arguments = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in arguments.groups or GROUPS:
        group, _, only = name.partition(".")
        module = importlib.import_module(f"tests.benchmarks.{MODULES[group]}")
        for benchmark in module.BENCHMARKS:
            if only in ("", benchmark.__name__):
                print(f"\n{group}.{benchmark.__name__}: {benchmark.__doc__}", flush=True)
                benchmark(arguments)
