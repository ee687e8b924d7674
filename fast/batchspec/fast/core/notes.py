"""What the reader could not use as it was given: counted, and named by place."""

from dataclasses import dataclass, field

from batchspec.spec.shapes import JsonObject

NAMED_PLACES = 100
_SHOWN_PLACES = 3

KINDS = {
    "blank_row": "Rows of a table that hold only spaces, and are left out",
    "left_out_by_template": "CHAT-2: messages that the chat template leaves out or changes, wholly or in part",
    "not_text": "CHAT-2: parts of messages that are left out, since they are not text",
    "unread_field": "CHAT-2: fields of messages that are not read",
    "tools_left_out": "CHAT-2: rows whose tools the chat template leaves out",
    "no_end_token": "CHAT-1: answers with no end token among their targets, which never teach the model to stop",
    "merged_with_prompt": "CHAT-1: answers that share a token with another's text, so that it is no target",
    "spelled_tokens": "CHAT-1: rows in which split_special_tokens spells out the template's own tokens",
    "not_only_answers": "CHAT-1: sides that hold more than answers, although all their tokens count in the loss",
    "turns_cut": "CHAT-3: messages that cut_turns leaves out",
    "exchange_too_long": "CHAT-3: exchanges that are left out, since they do not fit max_length even alone",
    "doubled_start": "Texts that begin with the start token twice, since the tokenizer adds its own",
    "doubled_end": "Texts that end with the end token twice, since the text or the tokenizer has its own",
}
_REMEDIES = {
    "turns_cut": " To keep them, use split, or raise max_length.",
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

    def unite(self, other: "Notes") -> None:
        """Add what is at other places: the two sides of a pair have one prompt."""
        for kind, places in other.places.items():
            for place in sorted(set(places) - set(self.places.get(kind, ())), key=places.index):
                self.add(kind, place)

    def sentences(self) -> list[str]:
        sentences = []
        for kind, count in self.counts.items():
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
