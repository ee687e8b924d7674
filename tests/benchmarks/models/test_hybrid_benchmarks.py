import pytest

from tests.models import needs_newest


@needs_newest
def test_they_run_in_miniature(capsys):
    pytest.importorskip("trl")
    from tests.benchmarks import bench_training
    from tests.benchmarks.models import bench_hybrids

    sizes = bench_training.Sizes(64, 64, 1, 2, 300, (32,), 64, (), 1)
    bench_hybrids.packing(None, sizes)
    bench_hybrids.sharing(None, sizes)
    assert capsys.readouterr().out.count("target >=") == 4
