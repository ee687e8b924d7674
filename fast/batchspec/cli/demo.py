"""``batchspec demo``."""

import ast
import sysconfig
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from batchspec.cli import flags
from batchspec.cli.show import show_view
from batchspec.cli.terminal import complain, say, show_json, show_table
from batchspec.spec import InputError
from batchspec.spec.options.packing import PackingOptions

if TYPE_CHECKING:
    from batchspec.fast import TokenStore

_BATCH_SIZE = 8


class _Exchange(NamedTuple):
    question: str
    thought: str
    answer: str


_SYSTEM = "System: You help the customers of a railway. Look up the timetable, and be brief.\n"
_CHAT = [
    _Exchange("When is the next train to the coast?", "It is 9:05, and they leave at half past.", "At 9:30."),
    _Exchange("Can I take my bicycle?", "That train has a luggage car.", "Yes, in the last car."),
    _Exchange("And when do I arrive?", "9:30 and two hours make 11:30.", "At 11:30."),
]


class _TreeSaving(NamedTuple):
    """The tokens that a chat costs with a document for each answer, and as a tree."""

    flat_tokens: int
    tree_tokens: int


def docstrings() -> list[bytes]:
    """The docstrings of the standard library's top-level modules. They are parsed, never imported."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with warnings.catch_warnings(action="ignore"):
            nodes: list[ast.AST] = [ast.parse(path.read_bytes())]
        for node in nodes:
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                nodes += node.body
                if text := ast.get_docstring(node):
                    found.append(text.encode(errors="replace"))
    if not found:
        raise InputError("this Python has no source files to read. Try batchspec pack on a file of your own.")
    return found


def _reasoning_chat() -> "TokenStore":
    """A document for each answer, as under a template that removes the thoughts of earlier turns."""
    from batchspec.fast import TokenStore

    past, documents = _SYSTEM, []
    for question, thought, answer in _CHAT:
        past += f"User: {question}\n"
        written = f"<think>{thought}</think> {answer}\n"
        ids, mask = list((past + written).encode()), [0] * len(past) + [1] * len(written)
        documents.append({"input_ids": ids, "completion_mask": mask, "prefix_group": 0})
        past += f"{answer}\n"
    return TokenStore.from_examples(documents)


def _tree_saving(chat: "TokenStore") -> _TreeSaving:
    from batchspec.fast import PackedSampler

    flat_tokens = int(chat.lengths.sum())
    return _TreeSaving(flat_tokens, PackedSampler(chat.trees(), flat_tokens, 1).ledger.tokens_out)


def _show_tree(chat: "TokenStore") -> None:
    from batchspec.data.jobs.show import view_chats

    say("A reasoning model's template removes earlier thoughts, so each answer has a context of its own.")
    say("batchspec trains such a chat as a tree. Here a token is a byte.\n")
    for view in view_chats(chat, range(1), None):
        show_view(view._replace(title="The tree"), lambda ids: bytes(ids).decode(), whole=True)
    flat, tree = _tree_saving(chat)
    say(
        f"With a record for each answer it costs {flat:,} tokens, and as a tree {tree:,}. The loss is the same."
    )
    say("The longer a chat is, the more its tree saves.\n")


def demo(max_length: flags.MaxLength = 2048, json: flags.Json = False) -> None:
    """Show a chat as a tree, pack the standard library's docstrings, and tell what each saves."""
    PackingOptions(max_length)
    complain("The first run compiles the kernels, which takes some seconds.")

    import numpy as np

    from batchspec import fast, reference

    texts = docstrings()
    lengths = [len(text) for text in texts]
    columns = {"input_ids": [np.frombuffer(text, np.uint8) for text in texts]}
    fast.gather(fast.plan_packing(lengths, max_length), columns)

    began = time.perf_counter()
    plan = fast.plan_packing(lengths, max_length)
    rows = fast.gather(plan, columns)
    seconds = time.perf_counter() - began
    expected = reference.plan_packing(lengths, max_length)
    equal = plan.ledger == expected.ledger and rows.to_pydict() == reference.gather(
        expected, {"input_ids": texts}
    )

    ledger = plan.ledger
    kept = [min(length, max_length) for length in lengths]
    batches = [kept[low : low + _BATCH_SIZE] for low in range(0, len(kept), _BATCH_SIZE)]
    unpacked = sum(len(batch) * max(batch) - sum(batch) for batch in batches)
    if json:
        show_json(
            {
                "rows": len(plan),
                "fill": ledger.fill,
                "padding_unpacked": unpacked,
                "equals_reference": equal,
                "ledger": ledger.to_dict(),
                "chat": _tree_saving(_reasoning_chat())._asdict(),
            }
        )
    else:
        _show_tree(_reasoning_chat())
        say(
            f"Now it packs {len(texts):,} docstrings of Python's library, with {ledger.tokens_in:,} tokens.\n"
        )
        unpacked_fill = ledger.tokens_out / (ledger.tokens_out + unpacked)
        show_table(
            ["", "Rows", "Padding", "Fill"],
            [
                (f"Padded batches of {_BATCH_SIZE}", len(texts), unpacked, f"{unpacked_fill:.1%}"),
                (f"Packed to {max_length:,}", len(plan), ledger.padding, f"{ledger.fill:.1%}"),
            ],
        )
        say(
            f"\nPacking took {seconds * 1000:.1f} ms and saved {unpacked - ledger.padding:,} tokens of padding."
        )
        say(
            f"Both ways cut {ledger.dropped.get('truncated', 0):,} tokens from {ledger.documents_cut} documents."
        )
        say(f"The fast rows {'equal' if equal else 'DIFFER FROM'} the reference's.")
    if not equal:
        raise typer.Exit(1)
