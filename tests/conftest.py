import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
if not os.path.exists("/dev/nvidiactl"):  # Triton reads this at import.
    os.environ.setdefault("TRITON_INTERPRET", "1")
gc.set_threshold(50_000)
collect_ignore = ["frameworks"]  # They need other libraries: nox -s frameworks.

common = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=200, derandomize=True, **common)
settings.register_profile("deep", max_examples=20_000, derandomize=False, print_blob=True, **common)
settings.register_profile("mutation", settings.get_profile("quick"), phases=[Phase.explicit, Phase.generate])
settings.load_profile(os.environ.get("BATCHSPEC_HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="module", autouse=True)
def _libraries_are_no_garbage():
    """A full collection would otherwise walk all of torch and transformers, again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _cache_of_its_own(tmp_path_factory):
    """No test reads or fills the user's cache."""
    os.environ["BATCHSPEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", params=["reference", "fast"])
def backend(request):
    from batchspec import fast, reference

    return {"reference": reference, "fast": fast}[request.param]


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the real command in this process, and gives its exit code, output and errors."""
    import sys
    from types import SimpleNamespace

    from batchspec.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["batchspec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
