import errno
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchspec.data.remote.cache import Cache, Cacheable, parse_size
from batchspec.spec import OptionError


def entry(name, download=None):
    key = hashlib.sha256(name.encode()).hexdigest()
    return Cacheable(name, key, 10, download or (lambda path: path.write_text(name * 10)))


def use(cache, name):
    with cache.holding([entry(name)], ""):
        return cache.fetch(entry(name)).read_text()


def present(cache):
    return "".join(name for name in "abcdef" if cache.path_of(entry(name)).exists())


def test_what_was_used_longest_ago_goes_first_unless_it_is_held(tmp_path):
    cache = Cache(tmp_path, 30)
    with cache.holding([entry("a")], "", lasting=True):
        for moment, name in enumerate("abcb"):
            use(cache, name)
            os.utime(cache.path_of(entry(name)).parent, (moment, moment))
        use(cache, "d")
        assert present(cache) == "abd"
        with pytest.raises(OptionError, match="is full: with b and 2 more, what is in use takes 40 bytes"):
            cache.holding(list(map(entry, "bcd")), "").__enter__()


def test_fetching_ahead_pushes_out_nothing_that_is_in_use(tmp_path):
    cache = Cache(tmp_path, 10)
    use(cache, "a")
    cache.fetch_if_room(entry("b"))
    assert present(cache) == "a"
    os.utime(cache.path_of(entry("a")).parent, (0, 0))
    cache.fetch_if_room(entry("b"))
    assert present(cache) == "b"


def test_many_users_take_turns_in_a_small_cache(tmp_path):
    cache, names = Cache(tmp_path, 20), "abcdef" * 5
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda name: use(cache, name), names)) == [name * 10 for name in names]
    assert len(present(cache)) == 2


def test_the_hold_of_a_process_that_died_is_over(tmp_path):
    cache = Cache(tmp_path, 10)
    use(cache, "a")
    (tmp_path / "holds" / "dead.lasting").write_text(entry("a").entry)
    assert use(cache, "b") == "b" * 10
    assert not list(tmp_path.glob("holds/dead*"))


def test_a_full_disk_is_named_and_leaves_no_part(tmp_path):
    def fill(path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cache, wanted = Cache(tmp_path, 10), entry("a", fill)
    with (
        cache.holding([wanted], ""),
        pytest.raises(OptionError, match="a cannot be put in the cache.*No space"),
    ):
        cache.fetch(wanted)
    assert not [path for path in tmp_path.rglob("*") if path.name in ("partial", "content")]


def test_sizes():
    assert [parse_size("it", text) for text in ("7", "1.5 kB", "2GiB", "3g")] == [7, 1500, 2**31, 3 * 10**9]
    for text in ("0", "-1", "lots", ""):
        with pytest.raises(OptionError, match="Give a size"):
            parse_size("it", text)
