"""CHAT-3: cutting a conversation between its exchanges."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple, get_args

from batchspec.fast.core.records import BadRow

CutTurns = Literal["keep_start", "keep_end", "split"]
CUT_TURNS: tuple[str, ...] = get_args(CutTurns)
_SYSTEM_ROLES = ("system", "developer")
_CHARACTERS_A_TOKEN = 4  # The first guess. Each trial tells it better.


class NoRoom(BadRow):
    """What every example begins with is too long."""


class Cut(NamedTuple):
    """What becomes of a conversation's messages, by their numbers.

    Attributes:
        examples: The messages of each example.
        too_long: The exchanges that do not fit even alone.
        left_out: The other messages that are in no example.
    """

    examples: list[list[int]]
    too_long: list[range]
    left_out: list[int]


def find_exchanges(roles: Sequence[str]) -> tuple[list[int], list[range]]:
    """The leading system messages, and the exchanges. What follows the last answer is in neither."""
    system = list(takewhile(lambda number: roles[number] in _SYSTEM_ROLES, range(len(roles))))
    ends = [
        number + 1
        for number, role in enumerate(roles)
        if role == "assistant"
        and (number + 1 == len(roles) or roles[number + 1] not in ("assistant", "tool"))
    ]
    return system, list(map(range, [len(system), *ends], ends))


def cut_conversation(
    roles: Sequence[str],
    sizes: Sequence[int],
    mode: str,
    max_length: int,
    measure: Callable[[list[int]], int | None],
) -> Cut:
    """Cut a conversation, with about two trials for each example.

    Args:
        sizes: About how many characters each message takes. They only tell which trials to begin with.
        measure: Gives the tokens that some of the messages take, or None if the template refuses them.
    """
    system, exchanges = find_exchanges(roles)
    if mode == "keep_end":
        exchanges.reverse()
    reached = list(accumulate((sum(sizes[own.start : own.stop]) for own in exchanges), initial=0))
    system_size, room = sum(sizes[: len(system)]), max_length * _CHARACTERS_A_TOKEN

    def messages(first: int, count: int) -> list[int]:
        return system + sorted(number for exchange in exchanges[first : first + count] for number in exchange)

    def fits(first: int, count: int) -> bool:
        nonlocal room
        tokens = measure(messages(first, count))
        if tokens:
            room = max_length * (system_size + reached[first + count] - reached[first]) // tokens
        return tokens is not None and tokens <= max_length

    examples, too_long, first = [], [], 0
    while first < len(exchanges) and (mode == "split" or first == 0):
        guess = bisect_right(reached, reached[first] + room - system_size) - 1 - first
        count = _most(len(exchanges) - first, max(guess, 1), lambda count: fits(first, count))  # noqa: B023
        if count:
            examples.append(messages(first, count))
        else:
            too_long.append(exchanges[first])
        first += max(count, 1)
    accounted = {number for part in (*examples, *too_long) for number in part}
    return Cut(examples, too_long, [number for number in range(len(roles)) if number not in accounted])


def _most(limit: int, guess: int, fits: Callable[[int], bool]) -> int:
    """The highest count up to `limit` that fits. The search leaves the guess in steps that double."""
    low, high, step = 0, limit + 1, 1  # `low` fits, and `high` does not.
    while low < guess < high:
        if fits(guess):
            low, guess = guess, min(guess + step, limit)
        else:
            high, guess = guess, guess - step
        step *= 2
    return low + bisect_left(range(low + 1, high), True, key=lambda count: not fits(count))
