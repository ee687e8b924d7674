"""A URL is refused wherever a path is asked for, and nothing is written. None of these is ever contacted."""

import os

import pytest

from batchspec import data
from batchspec.spec import OptionError
from tests.helpers import write_jsonl

MIX = "mix --weights a=1 --max-length 4 --rows-per-step 1 --steps 1"
COMMANDS = [
    "pack URL --max-length 4 --output out",
    "pack in.jsonl --max-length 4 --output URL",
    "pack in.jsonl --max-length 4 --output out --tokenizer none --chat-template URL",
    "show URL",
    "stats in.jsonl URL --max-length 4",
    "stats in.jsonl --max-length 4 --plot URL",
    "decompose in.jsonl --output URL",
    "decompose in.jsonl --output out --plot URL",
    f"{MIX} a=URL --output out",
    f"{MIX} a=in.jsonl --output URL",
    f"{MIX} a=in.jsonl --plot URL",
    "ab in.jsonl --model none --max-length 4 --output URL",
    "check reference --junit URL",
    "check reference --update-known-failures --known-failures URL",
    "vectors --output URL",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [1, 2]}])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_refuses_a_url(cli, command):
    result = cli(*command.replace("URL", "memory://bucket/out.png").split())
    assert (result.code, os.listdir()) == (2, ["in.jsonl"])
    assert "memory://bucket/out.png is a URL" in result.err


@pytest.mark.parametrize("url", ["memory://a", "MEMORY://a/*.jsonl", "file:///a", "simplecache::memory://a"])
@pytest.mark.parametrize("call", [data.read, data.read_manifest])
def test_a_call_refuses_a_url(call, url):
    with pytest.raises(OptionError, match="is a URL.*Give a local path"):
        call(url)


def test_a_colon_in_a_name_is_no_url(cli):
    assert cli("pack", "in.jsonl", "--max-length", 4, "--output", "run:1/out").code == 0
    assert data.read("run:1/out").lengths.tolist() == [2]
