"""The project's checks. Plain ``nox`` runs lint, types, tests and docs."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "docs"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml("pyproject.toml")
PARALLEL = ["-n", "2", "--dist", "loadfile"]
WITHOUT_TRL = ["tests/train/trainers/test_without_trl.py", "tests/fast/datasets", "tests/fast/storage"]


def install(session: nox.Session, *groups: str) -> None:
    """Install the checkout, editable, with these dependency groups."""
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    install(session, "types")
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, with seeded and quick property tests. Arguments after -- go to pytest."""
    install(session, "test")
    session.run("pytest", *(session.posargs or PARALLEL))


@nox.session(reuse_venv=False)
@nox.parametrize("extra", ["trl", "train"])
def lowest(session: nox.Session, extra: str) -> None:
    """Run the tests at the lowest declared versions: with TRL, and with a lower datasets than TRL takes."""
    session.install("uv")
    uv = "uv", "pip", "install"
    extras = [f"--extra={name}" for name in ("conformance", "datasets", "plot", "ray", "tokenizers", extra)]
    session.run_install(*uv, "--resolution", "lowest-direct", *extras, "-r", "pyproject.toml")
    tools = [tool for tool in nox.project.dependency_groups(PROJECT, "test") if "==" not in tool]
    session.run_install(*uv, "-e", ".", *tools)
    lines = Path("tests/compatibility/needs_pinned_versions.txt").read_text().splitlines()
    left_out = [f"--deselect={line}" for line in lines if line.startswith("tests/")]
    chosen = session.posargs or (PARALLEL if extra == "trl" else WITHOUT_TRL)
    session.run("pytest", "-k", "not smolvlm", *left_out, *chosen)


@nox.session
@nox.parametrize("trainer", ["axolotl==0.19.0", "llamafactory==0.9.5", "ms-swift==4.6.0", "verl==0.9.1"])
def beside(session: nox.Session, trainer: str) -> None:
    """Resolve the train extra together with another trainer's pins. Neither is installed."""
    session.install("uv")
    wanted = Path(session.create_tmp(), "requirements.in")
    wanted.write_text(f"{trainer}\nbatchspec[train] @ {Path.cwd().as_uri()}\n")
    session.run("uv", "pip", "compile", "--quiet", "--python-version=3.12", str(wanted), silent=True)


@nox.session
def trainers(session: nox.Session) -> None:
    """Check other trainers, and write the conformance results. Names after -- choose some of them."""
    session.install("-e", ".[conformance]", "torch==2.13.0", "uv")
    environments = Path(session.virtualenv.location, "environments")
    session.run("python", "-m", "tests.conformance.trainers", str(environments), *session.posargs)


@nox.session
def frameworks(session: nox.Session) -> None:
    """Run the guides to Lightning and torchtitan, and stop and resume them. Arguments after -- go to pytest."""
    session.install("-e", ".[train]", *nox.project.dependency_groups(PROJECT, "frameworks"))
    session.run("pytest", "tests/frameworks", *session.posargs, env={"WANDB_MODE": "disabled"})


@nox.session
def architectures(session: nox.Session) -> None:
    """Try every causal architecture, and write their page. Names after -- choose some, and write nothing."""
    install(session, "test")
    session.run("python", "-m", "tests.architectures", *session.posargs)
    if not session.posargs:
        session.run("pytest", "-m", "every_family", "tests/train/model")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into site/."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict")


@nox.session
def deep(session: nox.Session) -> None:
    """Run every property test on 20,000 fresh examples."""
    install(session, "test")
    session.run(
        "pytest", "-m", "hypothesis", "--hypothesis-profile=deep", *(session.posargs or ["-n", "auto"])
    )


@nox.session
def mutation(session: nox.Session) -> None:
    """Mutate the reference and the option checks, and list the mutants that the tests let live."""
    install(session, "test", "mutation")
    session.run("python", "-m", "tests.mutation", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Measure each speed target beside its peer. For the options, pass -- --help."""
    install(session, "test", "bench")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def generate(session: nox.Session) -> None:
    """Write the files that are generated from the contract and the code."""
    install(session, "test")
    session.run("python", "-m", "tests.generate")


@nox.session
def release(session: nox.Session) -> None:
    """Keep the code of today's guides, which the tests then run against all later code."""
    install(session, "test")
    session.run("python", "-m", "tests.compatibility.released_guides")
