import pytest

from tests.benchmarks import bench_device, bench_trees


def test_the_gpu_benchmarks_run_in_miniature_on_the_cpu(capsys):
    bench_device.gathering(None, "cpu", rows=(2,), width=64)
    bench_device.masks(None, "cpu", width=256)
    assert "create_block_mask" in capsys.readouterr().out


def test_the_tree_benchmarks_run_in_miniature(capsys):
    bench_trees.finding(None, documents=800)
    bench_trees.computed(None, documents=80, max_length=1024)
    assert capsys.readouterr().out.count("by content") == 3


def test_the_training_benchmarks_run_in_miniature(capsys):
    pytest.importorskip("trl")
    from tests.benchmarks import bench_sharing, bench_training, bench_tree_training

    sizes = bench_training.Sizes(64, 64, 1, 2, 300, (64, 256), 256, (256,), 2)
    bench_training.packing(None, sizes)
    bench_training.decomposition(None, sizes)
    bench_sharing.preferences(None, sizes)
    bench_sharing.groups(None, sizes)
    bench_tree_training.epochs(None, sizes, row=1024, runs=1)
    bench_tree_training.memory(None, sizes, row=1024)
    out = capsys.readouterr().out
    assert out.count("against TRL's packing") == 3
    assert "nothing shared" in out
    assert "against concatenate-and-chunk" in out


def test_the_benchmarks_of_growth_run_in_miniature(capsys):
    pytest.importorskip("trl")
    from tests.benchmarks.data import bench_growth

    bench_growth.turns(None, size=4, chats=1)
    bench_growth.messages(None, size=100)
    bench_growth.sequences(None, size=16)
    bench_growth.shards(None, size=2)
    bench_growth.steps(None, size=1000)
    assert capsys.readouterr().out.count("target <= 12") == 28
