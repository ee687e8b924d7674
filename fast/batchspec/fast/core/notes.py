"""What the reader could not use as it was given: counted, and named by place."""

from dataclasses import dataclass, field

from batchspec.spec.shapes import JsonObject

NAMED_PLACES = 100
_SHOWN_PLACES = 3

DIVIDED = "divided_chats"
"""The one kind of note that tells of no loss."""

KINDS = {
    "blank_row": "Rows of a table that hold only spaces, and are left out",
    "reasoning_left_out": "CHAT-5: answers whose reasoning the chat template leaves out of a whole chat",
    "unread_field": "CHAT-2: fields of messages that are not read",
    "merged_with_prompt": "CHAT-1: answers that share a token with another's text, so that it is no target",
    "spelled_tokens": "CHAT-4: tokens that open or end a turn, which a record's own text has and are spelled out",
    "turns_cut": "CHAT-3: messages that cut_turns leaves out",
    "exchange_too_long": "CHAT-3: exchanges that are left out, since they do not fit max_length even alone",
    DIVIDED: "CHAT-5: chats whose past the template rewrites, and which became several documents",
}
_REMEDIES = {
    "reasoning_left_out": " To keep it, leave out whole_chats.",
    "turns_cut": " Under split, these only follow the last answer. To keep others, use split, or raise max_length.",
    "exchange_too_long": " Their answers are not trained on. To keep them, raise max_length.",
}


@dataclass
class Notes:
    """For each of the `KINDS` that occurred: how often, and the first places."""

    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, place: str, count: int = 1) -> None:
        self.extend(Notes({kind: count}, {kind: [place]}))

    def extend(self, later: "Notes") -> None:
        for kind, count in later.counts.items():
            self.counts[kind] = self.counts.get(kind, 0) + count
            places = self.places.setdefault(kind, [])
            places += later.places[kind][: NAMED_PLACES - len(places)]

    def sentences(self, but: str = "") -> list[str]:
        """One for each kind that occurred, `but` one."""
        sentences = []
        for kind, count in self.counts.items():
            if kind == but:
                continue
            more = "; and more" if len(self.places[kind]) > _SHOWN_PLACES else ""
            places = "; ".join(self.places[kind][:_SHOWN_PLACES])
            sentences.append(f"{KINDS[kind]}: {count:,}. See {places}{more}.{_REMEDIES.get(kind, '')}")
        return sentences

    def to_dict(self) -> JsonObject:
        return {kind: {"count": count, "places": self.places[kind]} for kind, count in self.counts.items()}

    @classmethod
    def from_dict(cls, values: JsonObject) -> "Notes":
        return cls(*({kind: note[key] for kind, note in values.items()} for key in ("count", "places")))


def name_some(names: list[str]) -> str:
    """The first few, and how many more there are."""
    more = f", and {len(names) - _SHOWN_PLACES:,} more" if len(names) > _SHOWN_PLACES else ""
    return ", ".join(names[:_SHOWN_PLACES]) + more


def passed_over_sentences(by_reason: dict[str, list[str]]) -> list[str]:
    return [f"Passed over ({reason}): {name_some(paths)}." for reason, paths in by_reason.items()]
