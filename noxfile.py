"""The project's checks. Plain ``nox`` runs lint, types, tests and docs."""

import nox

nox.options.sessions = ["lint", "types", "tests", "docs"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml("pyproject.toml")
PARALLEL = ["-n", "2", "--dist", "loadfile"]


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
def lowest(session: nox.Session) -> None:
    """Run the tests at the lowest versions that are declared and can be installed together."""
    session.install("uv")
    uv = "uv", "pip", "install"
    session.run_install(*uv, "--resolution", "lowest-direct", "--all-extras", "-r", "pyproject.toml")
    tools = [own for own in nox.project.dependency_groups(PROJECT, "test") if "==" not in own]
    session.run_install(*uv, "-e", ".", *tools)
    session.run("pytest", *(session.posargs or PARALLEL))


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
    session.run("python", "-m", "tests.compatibility.surface")
