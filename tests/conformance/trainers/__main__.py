"""Checks each library in an environment of its own, and writes the results page. ``nox -s trainers`` runs it.

An environment is a folder of packages that is put before those of the session, so all share one torch.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.conformance.trainers.libraries import LIBRARIES, VERSIONS
from tests.conformance.trainers.page import PAGE, results_page, step_surprises

NO_NETWORK = ["unshare", "--net", "--map-root-user"]
NO_TELEMETRY = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}


def install(library, folder):
    """Fill the folder, unless it already holds these requirements."""
    record, wanted = (
        folder / "requirements.json",
        [library.install, library.install_alone, library.left_empty],
    )
    if record.exists() and json.loads(record.read_text()) == wanted:
        return
    shutil.rmtree(folder, ignore_errors=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs", "--target", str(folder)]
    subprocess.run([*uv, *library.install], check=True)
    if library.install_alone:
        subprocess.run([*uv, "--no-deps", *library.install_alone], check=True)
    for module in library.left_empty:
        (folder / f"{module}.py").touch()
    record.write_text(json.dumps(wanted))


def examine(library, folder):
    """The library's results. What it logs is shown only if the run fails."""
    output = folder / "results.json"
    program = ["steps"] if library.name in VERSIONS else ["examine", library.name]
    command = [sys.executable, "-m", f"tests.conformance.trainers.{program[0]}", *program[1:], str(output)]
    environment = {**os.environ, **NO_TELEMETRY, "PYTHONPATH": str(folder)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Without it, imports take most of each run.
    run = subprocess.run([*NO_NETWORK, *command], env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{library.name} could not be examined:\n{run.stderr[-4000:]}")
    return json.loads(output.read_text(encoding="utf-8"))


def main():
    known = LIBRARIES | VERSIONS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", type=Path, help="The folder in which environments are kept.")
    parser.add_argument("names", nargs="*", help=f"Some of {', '.join(known)}. The page needs all.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no library {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    if shutil.which(NO_NETWORK[0]) is None:
        sys.exit("The libraries run without a network, which needs Linux's unshare.")
    examined, surprises = {}, []
    for name in arguments.names or known:
        print(f"Examining {name}", flush=True)
        folder = arguments.environments.resolve() / name
        install(known[name], folder)
        examined[name] = examine(known[name], folder)
        if name in VERSIONS:
            found = step_surprises(examined[name]["steps"])
        else:
            found = LIBRARIES[name].surprises(examined[name]["results"])
        surprises += [f"{name}: {text}" for text in found]
    if surprises:
        sys.exit("\n".join(surprises))
    if examined.keys() == known.keys():
        PAGE.write_text(results_page(examined, [examined[name] for name in VERSIONS]), encoding="utf-8")
        print(f"Wrote {PAGE}")


if __name__ == "__main__":
    main()
