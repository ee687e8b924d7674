from tests.benchmarks import bench_device


def test_the_gpu_benchmarks_run_in_miniature_on_the_cpu(capsys):
    bench_device.gathering(None, "cpu", rows=(2,), width=64)
    bench_device.masks(None, "cpu", width=256)
    bench_device.training(None, "cpu", width=1024, hidden=64, layers=1, steps=2)
    out = capsys.readouterr().out
    assert out.count("real tokens a second") == 3
    assert "create_block_mask" in out
