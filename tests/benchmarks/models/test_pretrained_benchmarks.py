from types import SimpleNamespace

import pytest

from tests.helpers import write_jsonl
from tests.models import byte_tokenizer, llama


def test_they_run_in_miniature(tmp_path, capsys):
    pytest.importorskip("trl")
    from tests.benchmarks.bench_tree_training import made_up_runs
    from tests.benchmarks.models import bench_pretrained

    name = str(tmp_path / "model")
    llama().save_pretrained(name)
    byte_tokenizer().save_pretrained(name)
    files = {
        "instructions": [{"instruction": "Count.", "output": "1 " * n} for n in range(1, 10)],
        "pairs": [{"prompt": "Well? " * n, "chosen": "Yes." * n, "rejected": "No!"} for n in range(1, 5)],
        "runs": [
            run | {"completion_mask": [int(label >= 0) for label in run["labels"]]}
            for run in made_up_runs(1, 1024)
        ],
    }
    for option, records in files.items():
        write_jsonl(tmp_path / f"{option}.jsonl", records)
    arguments = SimpleNamespace(**{option: tmp_path / f"{option}.jsonl" for option in files})
    bench_pretrained.instructions(arguments, name, count=9, row=128)
    bench_pretrained.preferences(arguments, name, count=4)
    bench_pretrained.agent(arguments, name, row=1024)
    assert capsys.readouterr().out.count("  against ") == 6
