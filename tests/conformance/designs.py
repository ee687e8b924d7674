"""Collators, packers and samplers that are right, but not ours. They share no code with batchspec."""

import random
from itertools import islice
from types import SimpleNamespace

import numpy as np

X = -100


def documents(examples, max_length=None, truncation_mode="keep_start"):
    """For each example, its segments as lists of (id, label)."""
    rows = []
    for example in examples:
        ids = [int(token) for token in example["input_ids"]]
        labels = [int(label) for label in example.get("labels", ids)]
        for key in ("completion_mask", "assistant_masks"):
            if key in example:
                labels = [label if kept else X for label, kept in zip(labels, example[key])]
        tokens = list(zip(ids, labels))
        if "attention_mask" in example:
            tokens = [token for token, real in zip(tokens, example["attention_mask"]) if real]
        lengths = example.get("seq_lengths", [len(tokens)])
        owned = list(zip((owner for owner, length in enumerate(lengths) for _ in range(length)), tokens))
        if max_length:
            owned = owned[:max_length] if truncation_mode == "keep_start" else owned[-max_length:]
        segments = {}
        for owner, token in owned:
            segments.setdefault(owner, []).append(token)
        rows.append(list(segments.values()))
    return rows


class Collator:
    """Lays segments out in rows, with every signal. A design keeps some, and a fault changes one."""

    def __init__(self, present, left=False, backwards=False):
        self.present, self.left, self.backwards = present, left, backwards

    def collate_sft(
        self, examples, pad_token_id, max_length=None, truncation_mode="keep_start", padding_free=False
    ):
        rows = documents(examples, max_length, truncation_mode)
        if self.backwards:
            rows = [row[::-1] for row in rows[::-1]]
        if padding_free:
            rows = [[segment for row in rows for segment in row]]
        return self.present(self.lay_out(rows, pad_token_id))

    def lay_out(self, rows, pad_token_id):
        width = max(1, *(sum(map(len, row)) for row in rows))
        cells = []
        for row in rows:
            real = [
                (token, label if at else X, at, number)
                for number, segment in enumerate(row, 1)
                for at, (token, label) in enumerate(segment)
            ]
            padding = [(pad_token_id, X, 0, 0)] * (width - len(real))
            cells.append(padding + real if self.left else real + padding)
        return dict(
            zip(("input_ids", "labels", "position_ids", "segment_ids"), np.moveaxis(np.array(cells), 2, 0))
        )


def only(batch, *keys):
    return {key: batch[key] for key in ("input_ids", "labels", *keys)}


def sees(batch):
    segments = batch["segment_ids"]
    together = (segments[:, :, None] == segments[:, None, :]) & (segments[:, None, :] > 0)
    return (np.tril(together) | np.eye(segments.shape[1], dtype=bool))[:, None]


def shifted(batch):
    labels = np.roll(batch["labels"], -1, axis=1)
    labels[:, -1] = X
    return {"inputs": batch["input_ids"], "targets": labels, "segment_ids": batch["segment_ids"]}


def offsets(batch):
    return np.append(np.flatnonzero(batch["position_ids"] == 0), batch["input_ids"].size).astype(np.int32)


def lengths(batch):
    return [np.diff(np.append(np.flatnonzero(row == 0), len(row))).tolist() for row in batch["position_ids"]]


def first_label_kept(batch):
    batch["labels"][:, 0] = batch["input_ids"][:, 0]
    return only(batch, "position_ids")


def loss_mask(batch):
    weights = (batch["labels"] != X).astype(np.float32)
    return batch | {"labels": np.maximum(batch["labels"], 0), "loss_mask": weights}


LAYOUTS = {
    "positions alone, and the label in column 0": first_label_kept,
    "segment ids in the mask": lambda batch: (
        only(batch, "position_ids") | {"attention_mask": batch["segment_ids"]}
    ),
    "segment ids, in 32 bits": lambda batch: {key: values.astype(np.int32) for key, values in batch.items()},
    "a boolean mask": lambda batch: only(batch, "position_ids") | {"mask": sees(batch)[:, 0]},
    "an additive mask": lambda batch: only(batch) | {"attention_mask": np.where(sees(batch), 0, -np.inf)},
    "offsets, in lists": lambda batch: {
        key: values.tolist() for key, values in (only(batch) | {"cu_seqlens": offsets(batch)}).items()
    },
    "lengths of documents": lambda batch: only(batch) | {"doc_lens": lengths(batch)},
    "shifted targets": shifted,
    "a loss mask": loss_mask,
    "an object": lambda batch: SimpleNamespace(**batch),
}


class Pairs:
    """Pads on the left, has labels, and gives each side keys of its own."""

    def collate_preference(self, examples, pad_token_id, max_length=None, truncation_mode="keep_start"):
        examples, batch = examples[::-1], {}
        collator = Collator(lambda own: only(own) | {"attention_mask": own["segment_ids"]}, left=True)
        for side in ("chosen", "rejected"):
            joined = [
                {
                    "input_ids": [*own["prompt_ids"], *own[f"{side}_ids"]],
                    "labels": [*[X] * len(own["prompt_ids"]), *own[f"{side}_ids"]],
                }
                for own in examples
            ]
            sides = collator.collate_sft(joined, pad_token_id, max_length, truncation_mode)
            batch |= {f"{side}_{key}": values for key, values in sides.items()}
        return batch | {key: [own[key] for own in examples] for key in examples[0] if key.startswith("ref_")}


class InProportion:
    own_truncation = True

    def collate_sft(self, examples, pad_token_id, max_length=None):
        if "seq_lengths" in examples[0]:
            raise NotImplementedError
        rows = documents(examples)
        for row in filter(None, rows):
            if max_length and len(row[0]) > max_length:
                middle = len(row[0]) // 2
                row[0] = row[0][: max_length // 2] + row[0][middle : middle + (max_length + 1) // 2]
        return only(Collator(None).lay_out(rows, pad_token_id))


def next_fit(items, max_length, size=len):
    rows, room = [], 0
    for item in items:
        if size(item) > room:
            rows.append([])
            room = max_length
        rows[-1].append(item)
        room -= size(item)
    return rows


class NextFit:
    def pack(self, documents, max_length):
        rows = next_fit([ids[:max_length] for ids in documents if ids], max_length)
        return [
            {"input_ids": [token for ids in row for token in ids], "seq_lengths": list(map(len, row))}
            for row in rows
        ]


class InWindows(NextFit):
    window = 1000

    def pack(self, documents, max_length):
        windows = (documents[first : first + self.window] for first in range(0, len(documents), self.window))
        return [row for own in windows for row in NextFit.pack(self, own, max_length)]


class Repacking:
    """Shuffles and packs anew in each epoch, so its steps vary. Ranks take every n-th row. It adopts a state's seed."""

    def __init__(self, lengths, max_length, rows_per_step, seed, rank, world_size):
        if rows_per_step % world_size:
            raise ValueError("the rows do not divide")
        self.lengths, self.max_length, self.rows_per_step = lengths, max_length, rows_per_step
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self.epoch = self.done = self.skip = 0

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch, self.skip = epoch, 0

    def shuffled(self, pieces):
        return random.Random(f"{self.seed} {self.epoch}").sample(pieces, len(pieces))

    def rows(self):
        pieces = [
            (number, 0, min(length, self.max_length)) for number, length in enumerate(self.lengths) if length
        ]
        return next_fit(self.shuffled(pieces), self.max_length, lambda piece: piece[2])

    def steps(self):
        rows, size = self.rows(), self.rows_per_step
        return [
            rows[at + self.rank : at + size : self.world_size] for at in range(0, len(rows) - size + 1, size)
        ]

    def __iter__(self):
        self.done, self.skip = self.skip, 0
        for step in islice(self.steps(), self.done, None):
            self.done += 1
            yield step

    def identity(self):
        return [self.lengths, self.max_length, self.rows_per_step]

    def state_dict(self):
        return {"seed": self.seed, "epoch": self.epoch, "done": self.done, "identity": self.identity()}

    def load_state_dict(self, state):
        if state["identity"] != self.identity():
            raise ValueError("another run's state")
        self.seed, self.epoch, self.done, self.skip = (
            state["seed"],
            state["epoch"],
            state["done"],
            state["done"],
        )


class Pipeline:
    """From examples to batches with segment ids in the mask."""

    sampler = Repacking

    def epoch_batches(self, examples, max_length, pad_token_id, rows_per_step, seed, epoch, rank, world_size):
        texts = [row[0] for row in documents(examples) if len(row[0]) <= max_length]
        sampler = self.sampler(list(map(len, texts)), max_length, rows_per_step, seed, rank, world_size)
        sampler.set_epoch(epoch)
        for step in sampler:
            yield self.present(
                Collator(None).lay_out([[texts[own[0]] for own in row] for row in step], pad_token_id)
            )

    def present(self, batch):
        return LAYOUTS["segment ids in the mask"](batch)


def sampler_of(kind):
    def packed_sampler(lengths, max_length, rows_per_step, seed, rank, world_size):
        return kind(lengths, max_length, rows_per_step, seed, rank, world_size)

    return SimpleNamespace(packed_sampler=packed_sampler)
