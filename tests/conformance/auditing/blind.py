"""Faults and right designs that a model wrote from the guide alone, without reading the checks."""

import itertools
import random
import tempfile

import torch
import torch.nn.functional as F

from batchspec import conformance

PAD, EOS, NO = 0, 2, -100
FAULTS, DESIGNS = {}, {}


def case(table, sentence):
    def add(function):
        table[sentence] = function
        return function

    return add


def toks(r, low, high, vocab=30000):
    return [r.randrange(10, vocab) for _ in range(r.randint(low, high))]


def sft(n=24, seed=0, vocab=30000):
    r, out = random.Random(seed), []
    for _ in range(n):
        p, c = toks(r, 3, 8, vocab), [*toks(r, 3, 11, vocab), EOS]
        out.append({"input_ids": p + c, "labels": [NO] * len(p) + c})
    return out


def chats(key, n=16):
    r, out = random.Random(1), []
    for _ in range(n):
        ids, mask = [], []
        for _ in range(r.randint(1, 3)):
            p, c = toks(r, 3, 6), toks(r, 3, 6)
            ids += p + c
            mask += [0] * len(p) + [1] * len(c)
        out.append({"input_ids": ids, key: mask})
    return out


def pairs(n=16):
    r = random.Random(2)
    return [
        {
            "prompt_ids": toks(r, 4, 8),
            "chosen_ids": [*toks(r, 3, 12), EOS],
            "rejected_ids": [*toks(r, 3, 12), EOS],
            "ref_chosen_logps": -r.uniform(5, 40),
            "ref_rejected_logps": -r.uniform(5, 40),
        }
        for _ in range(n)
    ]


def rollouts(n=16):
    r, out = random.Random(3), []
    for _ in range(n):
        c = [*toks(r, 3, 12), EOS]
        out.append(
            {
                "prompt_ids": toks(r, 3, 8),
                "completion_ids": c,
                "advantages": r.gauss(0, 1),
                "old_logps": [-r.uniform(0.1, 4) for _ in c],
            }
        )
    return out


def groups(items, n):
    return [items[i : i + n] for i in range(0, len(items), n)]


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


def pad(rows, value, left=False, width=None):
    width = width or max(map(len, rows))
    return torch.tensor(
        [[value] * (width - len(x)) + list(x) if left else list(x) + [value] * (width - len(x)) for x in rows]
    )


def padded(some, left=False, value=PAD, width=None):
    return {
        "input_ids": pad([e["input_ids"] for e in some], value, left, width),
        "labels": pad([e["labels"] for e in some], NO, left, width),
        "attention_mask": pad([[1] * len(e["input_ids"]) for e in some], 0, left, width),
    }


def flat(some):
    return {
        "input_ids": torch.tensor([[t for e in some for t in e["input_ids"]]]),
        "labels": torch.tensor([[t for e in some for t in [NO, *e["labels"][1:]]]]),
        "position_ids": torch.tensor([[i for e in some for i in range(len(e["input_ids"]))]]),
    }


def block_mask(segments):
    s = torch.tensor(segments)
    return (s[:, None] == s[None, :]).tril()[None, None]


def side(e, key):
    return {"input_ids": e["prompt_ids"] + e[key], "labels": [NO] * len(e["prompt_ids"]) + e[key]}


def pair_batch(some):
    b = padded([side(e, "chosen_ids") for e in some] + [side(e, "rejected_ids") for e in some])
    return {**b, **refs(some)}


def refs(some):
    return {k: torch.tensor([e[k] for e in some]) for k in ("ref_chosen_logps", "ref_rejected_logps")}


def rollout_batch(some):
    return {
        "prompt_ids": pad([e["prompt_ids"] for e in some], PAD, True),
        "prompt_mask": pad([[1] * len(e["prompt_ids"]) for e in some], 0, True),
        "completion_ids": pad([e["completion_ids"] for e in some], PAD),
        "completion_mask": pad([[1] * len(e["completion_ids"]) for e in some], 0),
        "advantages": torch.tensor([e["advantages"] for e in some]),
        "old_logps": pad([e["old_logps"] for e in some], 0.0),
    }


def weighted():
    r = random.Random(4)
    return [{**e, "example_weight": r.choice([0.25, 0.5, 1.0, 2.0, 3.0])} for e in sft()]


def token_weights(e):
    return [0.0 if t == NO else e["example_weight"] for t in e["labels"]]


def long_texts():
    r = random.Random(5)
    return [{"input_ids": ids, "labels": list(ids)} for ids in (toks(r, 20, 90) for _ in range(8))]


def windows(examples, size, overlap, masked):
    rows = []
    for e in examples:
        ids, start = e["input_ids"], 0
        while True:
            piece = ids[start : start + size]
            hide = min(len(piece), masked if start else 1)
            rows.append({"input_ids": piece, "labels": [NO] * hide + piece[hide:]})
            if start + size >= len(ids):
                break
            start += size - overlap
    return [padded(g) for g in groups(rows, 4)]


def trees(continue_positions=False, count_shared=True, shared_targets=False):
    """Three branches after a trunk. Each branch begins with a header token that is no target."""
    r, examples, batches = random.Random(6), [], []
    for _ in range(5):
        p, first = toks(r, 4, 7), toks(r, 3, 5)
        trunk, trunk_labels = p + first, [NO] * len(p) + (first if shared_targets else [NO] * len(first))
        ids, labels, positions, node = (
            list(trunk),
            list(trunk_labels),
            list(range(len(trunk))),
            [0] * len(trunk),
        )
        weights = [0.0 if t == NO else 3.0 if count_shared else 1.0 for t in labels]
        for k in (1, 2, 3):
            branch = [2 + k, *toks(r, 4, 8)]
            examples.append({"input_ids": trunk + branch, "labels": [*trunk_labels, NO, *branch[1:]]})
            start = len(ids) if continue_positions else len(trunk)
            positions += range(start, start + len(branch))
            ids += branch
            labels += [NO, *branch[1:]]
            weights += [0.0] + [1.0] * (len(branch) - 1)
            node += [k] * len(branch)
        n = torch.tensor(node)
        batches.append(
            {
                "input_ids": torch.tensor([ids]),
                "labels": torch.tensor([labels]),
                "position_ids": torch.tensor([positions]),
                "loss_weights": torch.tensor([weights]),
                "attention_mask": ((n[:, None] == n[None, :]) | (n[None, :] == 0)).tril()[None, None],
            }
        )
    return batches, examples


# Faults in batches


@case(FAULTS, "The pad token is the end token and labels are masked by value, so stopping is never learnt")
def eos_masked():
    ex = sft()
    batches = [padded(g, value=EOS) for g in groups(ex, 4)]
    for b in batches:
        b["labels"][b["input_ids"] == EOS] = NO
    return conformance.audit(batches, ex, max_length=32)


@case(FAULTS, "Tokens of a 128k vocabulary pass through a uint16 cache, so the few high ids wrap around")
def uint16():
    ex = sft()
    for e in ex[::5]:
        e["input_ids"][-3] = e["labels"][-3] = 128009
    rows = [{k: [t if t == NO else t % 65536 for t in v] for k, v in e.items()} for e in ex]
    return conformance.audit([padded(g) for g in groups(rows, 4)], ex, max_length=32)


@case(
    FAULTS,
    "The dense mask numbers documents by counting end tokens, so later turns of a chat cannot see earlier ones",
)
def mask_from_eos():
    turns = sft(32)
    ex = [{k: a[k] + b[k] for k in a} for a, b in groups(turns, 2)]
    batches = []
    for g in groups(ex, 2):
        b = flat(g)
        end = (b["input_ids"][0] == EOS).long()
        batches.append({**b, "attention_mask": block_mask((end.cumsum(0) - end).tolist())})
    return conformance.audit(batches, ex, max_length=96)


@case(
    FAULTS,
    "The additive block mask is built once and cached by shape, so later rows get the first row's boundaries",
)
def cached_mask():
    ex, cache, batches = sft(), {}, []
    for g in groups(ex, 3):
        fill = 64 - sum(len(e["input_ids"]) for e in g)
        g = [*g, {"input_ids": [PAD] * fill, "labels": [NO] * fill}]
        if 64 not in cache:
            allowed = block_mask([i for i, e in enumerate(g) for _ in e["input_ids"]])
            cache[64] = torch.zeros(allowed.shape).masked_fill(~allowed, torch.finfo(torch.float32).min)
        batches.append({**flat(g), "attention_mask": cache[64].clone()})
    return conformance.audit(batches, ex, max_length=64)


@case(FAULTS, "A greedy packer forgets the document that made the row overflow")
def overflow_lost():
    ex, rows, row = sft(40), [], []
    for e in ex:
        if sum(len(x["input_ids"]) for x in [*row, e]) > 96:
            rows.append(row)
            row = []
        else:
            row.append(e)
    return conformance.audit([flat(g) for g in [*rows, row] if g], ex, max_length=96)


@case(
    FAULTS,
    "Truncation cuts to max_length and then writes an end token over the last place, teaching stops in mid-sentence",
)
def forced_end():
    ex = sft()
    rows = [{k: [*v[:13], EOS] if len(v) > 14 else v for k, v in e.items()} for e in ex]
    return conformance.audit([padded(g) for g in groups(rows, 4)], ex, max_length=14, intended=["cut"])


@case(FAULTS, "Chosen and rejected rows are each sorted by their own length, which mixes up the pairs")
def sides_sorted():
    ex, batches = pairs(), []
    for g in groups(ex, 4):

        def by(key, some=g):
            return sorted(some, key=lambda pair: len(pair["prompt_ids"]) + len(pair[key]))

        rows = [side(e, "chosen_ids") for e in by("chosen_ids")] + [
            side(e, "rejected_ids") for e in by("rejected_ids")
        ]
        batches.append({**padded(rows), **refs(by("chosen_ids"))})
    return conformance.audit(batches, ex, max_length=32)


@case(
    FAULTS,
    "The rejected side is padded to the chosen side's width, which silently cuts longer rejected answers",
)
def rejected_cut():
    ex, batches = pairs(32), []
    for g in groups(ex, 2):
        chosen = [side(e, "chosen_ids") for e in g]
        width = max(len(e["input_ids"]) for e in chosen)
        rejected = [{k: v[:width] for k, v in side(e, "rejected_ids").items()} for e in g]
        batches.append({**padded(chosen + rejected), **refs(g)})
    return conformance.audit(batches, ex, max_length=32)


@case(
    FAULTS,
    "Cached reference log-probabilities are read by the place in the epoch, though the pairs were shuffled",
)
def stale_refs():
    ex = pairs()
    batches = [{**pair_batch(g), **refs(old)} for g, old in zip(groups(shuffled(ex, 1), 4), groups(ex, 4))]
    return conformance.audit(batches, ex, max_length=32)


@case(FAULTS, "Advantages are tiled over a group's rollouts where they should be repeated in order")
def advantages_transposed():
    ex = rollouts()
    for g in groups(ex, 4):
        for e in g:
            e["prompt_ids"] = list(g[0]["prompt_ids"])
    batches = [rollout_batch(g) for g in groups(ex, 8)]
    for b in batches:
        b["advantages"] = b["advantages"].view(2, 4).t().flatten()
    return conformance.audit(batches, ex, max_length=32)


@case(
    FAULTS,
    "Old log-probabilities are padded on the left like the prompts, while completions are padded on the right",
)
def logps_left():
    ex = rollouts()
    batches = [
        {**rollout_batch(g), "old_logps": pad([e["old_logps"] for e in g], 0.0, True)} for g in groups(ex, 4)
    ]
    return conformance.audit(batches, ex, max_length=32)


@case(
    FAULTS, "An agent rollout's mask is rebuilt from the first response token on, so tool outputs are trained"
)
def tool_outputs():
    ex, rows = chats("response_mask"), []
    for e in ex:
        at = e["response_mask"].index(1)
        rows.append({"input_ids": e["input_ids"], "labels": [NO] * at + e["input_ids"][at:]})
    return conformance.audit([flat(g) for g in groups(rows, 4)], ex, max_length=64)


@case(FAULTS, "Per-token advantages are written into zeros_like(input_ids), which truncates them to integers")
def integer_advantages():
    r = random.Random(7)
    ex = [{**e, "advantages": [0.0 if t == NO else r.gauss(0, 1) for t in e["labels"]]} for e in sft()]
    batches = [
        {**padded(g), "advantages": pad([e["advantages"] for e in g], 0.0).long().float()}
        for g in groups(ex, 4)
    ]
    return conformance.audit(batches, ex, max_length=32)


@case(FAULTS, "A packed row gives all its documents their mean weight")
def row_weight():
    ex, batches = weighted(), []
    for g in groups(ex, 4):
        b = flat(g)
        batches.append(
            {**b, "loss_weights": (b["labels"] != NO) * (sum(e["example_weight"] for e in g) / len(g))}
        )
    return conformance.audit(batches, ex, max_length=96)


@case(FAULTS, "Each rank seeds its shuffle with seed + rank and then takes its stride of that order")
def rank_seed():
    ex = sft(32)

    def batches(rank, world_size, epoch):
        return [padded(g) for g in groups(shuffled(ex, 100 * epoch + rank)[rank::world_size], 4)]

    return conformance.audit(batches, ex, max_length=32, world_size=2, epochs=2)


@case(
    FAULTS, "The data is cut to whole steps before the shuffle, so the same tail is missing from every epoch"
)
def same_tail():
    ex = sft(31)

    def batches(rank, world_size, epoch):
        return [padded(g) for g in groups(shuffled(ex[:24], epoch)[rank::world_size], 4)]

    return conformance.audit(batches, ex, max_length=32, world_size=2, epochs=3, intended=["drop_last"])


@case(FAULTS, "In the short last step a rank with no rows yields no batch, so the others hang")
def empty_rank():
    ex = sft(18)

    def batches(rank, world_size, epoch):
        shares = [step[4 * rank : 4 * rank + 4] for step in groups(shuffled(ex, epoch), 4 * world_size)]
        return [padded(g) for g in shares if g]

    return conformance.audit(batches, ex, max_length=32, world_size=2)


@case(
    FAULTS,
    "Sliding windows mask the stride and not the overlap, so part of each later window is never trained",
)
def window_gap():
    ex = long_texts()
    return conformance.audit(windows(ex, 24, 8, 16), ex, max_length=24, intended=["split", "overlap"])


@case(FAULTS, "A tree has the right mask, but positions run on through the siblings")
def tree_positions():
    batches, ex = trees(continue_positions=True)
    return conformance.audit(batches, ex, max_length=64)


# Right batches


@case(
    DESIGNS,
    "Left padding with the end token to a fixed width, with positions from the mask and real end tokens trained",
)
def left_eos():
    ex = sft()
    batches = [padded(g, left=True, value=EOS, width=24) for g in groups(shuffled(ex, 0), 4)]
    for b in batches:
        b["position_ids"] = (b["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return conformance.audit(batches, ex, max_length=24, intended=[])


@case(
    DESIGNS, "Chats in one flat row with labels shifted in each document, int32 offsets and a padding segment"
)
def shifted_flat():
    ex, batches = chats("assistant_masks"), []
    for g in groups(ex, 4):
        ids, targets, positions, offsets = [], [], [], [0]
        fill = 8 - sum(len(e["input_ids"]) for e in g) % 8
        for e in [*g, {"input_ids": [PAD] * fill, "assistant_masks": [0] * fill}]:
            ids += e["input_ids"]
            targets += [t if m else NO for t, m in zip(e["input_ids"][1:], e["assistant_masks"][1:])] + [NO]
            positions += range(len(e["input_ids"]))
            offsets.append(len(ids))
        batches.append(
            {
                "input_ids": torch.tensor([ids]),
                "shift_labels": torch.tensor([targets]),
                "position_ids": torch.tensor([positions]),
                "cu_seqlens": torch.tensor(offsets, dtype=torch.int32),
                "max_seqlen": max(positions) + 1,
            }
        )
    return conformance.audit(batches, ex, max_length=160, intended=[])


@case(DESIGNS, "Pairs are sorted by length as wholes and interleaved, with their reference log-probabilities")
def interleaved():
    ex = pairs()
    order = sorted(ex, key=lambda e: len(e["chosen_ids"]) + len(e["rejected_ids"]))
    batches = [
        {**padded([side(e, k) for e in g for k in ("chosen_ids", "rejected_ids")]), **refs(g)}
        for g in groups(order, 4)
    ]
    return conformance.audit(batches, ex, max_length=32, intended=["interleaved"])


@case(
    DESIGNS,
    "Rollouts with no advantage are filtered out, and the rest are sorted by length with all their columns",
)
def filtered_rollouts():
    ex = rollouts(20)
    for e in ex[4:8]:
        e["advantages"] = 0.0
    kept = sorted((e for e in ex if e["advantages"]), key=lambda e: len(e["completion_ids"]))
    return conformance.audit(
        [rollout_batch(g) for g in groups(kept, 4)], ex, max_length=32, intended=["subset"]
    )


@case(DESIGNS, "Packed documents weigh their example weight over their number of targets")
def example_mean():
    ex, batches = weighted(), []
    for g in groups(ex, 4):
        w = [x / sum(t != NO for t in e["labels"]) for e in g for x in token_weights(e)]
        batches.append({**flat(g), "loss_weights": torch.tensor([w])})
    return conformance.audit(batches, ex, max_length=96, intended=["example_mean"])


@case(DESIGNS, "Two ranks with accumulation fill the short last step with copies that have no targets")
def fillers():
    ex = sft(19)

    def batches(rank, world_size, epoch):
        order = shuffled(ex, epoch)
        order += [{**e, "labels": [NO] * len(e["labels"])} for e in order[: -len(order) % (4 * world_size)]]
        return [padded(g) for g in groups(order[rank::world_size], 2)]

    return conformance.audit(batches, ex, max_length=32, world_size=2, epochs=2, accumulation=2, intended=[])


@case(DESIGNS, "Sliding windows keep eight tokens as context, and train each token once")
def right_windows():
    ex = long_texts()
    return conformance.audit(windows(ex, 24, 8, 8), ex, max_length=24, intended=["split", "overlap"])


@case(
    DESIGNS,
    "A tree with a dense mask trains a shared first answer once, with the weight of its three documents",
)
def right_tree():
    batches, ex = trees(shared_targets=True)
    return conformance.audit(batches, ex, max_length=64, intended=[])


# Steps


def step(loss=None, collator=padded, examples=None, at=None, **methods):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=96,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=128,
            pad_token_id=PAD,
            use_cache=False,
        )
    )
    if loss:

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(self, model, inputs, num_items_in_batch)

        methods["compute_loss"] = compute_loss
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            use_cpu=True,
            report_to=[],
            remove_unused_columns=False,
            save_strategy="no",
        )
        trainer = type("Custom", (Trainer,), methods)(
            model, args, train_dataset=examples or sft(12, vocab=96), data_collator=collator
        )
        return conformance.audit_step(trainer) if at is None else conformance.audit_step(trainer, step=at)


def summed(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=NO, reduction="sum")


def hidden(model, inputs):
    return model.model(
        input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]
    ).last_hidden_state


@case(FAULTS, "A chunked loss shifts inside each chunk, and loses the target at every chunk's edge")
def chunk_edges():
    def loss(self, model, inputs, n):
        parts = zip(hidden(model, inputs).split(4, 1), inputs["labels"].split(4, 1))
        return sum(summed(model.lm_head(h[:, :-1]), y[:, 1:]) for h, y in parts if y.shape[1] > 1) / n

    return step(loss)


@case(FAULTS, "A memory-saving loss multiplies by lm_head.weight.data, so the head never learns")
def head_data():
    def loss(self, model, inputs, n):
        return (
            summed(
                F.linear(hidden(model, inputs)[:, :-1], model.lm_head.weight.data), inputs["labels"][:, 1:]
            )
            / n
        )

    return step(loss)


@case(
    FAULTS, "The collator gives a causal block mask as floats of 0 and 1, which the model adds to its scores"
)
def float_mask():
    def collator(some):
        return {
            **flat(some),
            "attention_mask": block_mask([i for i, e in enumerate(some) for _ in e["input_ids"]]).float(),
        }

    return step(collator=collator)


@case(
    FAULTS,
    "The step's token count comes from the attention mask, so prompts dilute the loss by a varying factor",
)
def counts_prompts():
    def get_batch_samples(self, iterator, count, *rest, **options):
        some = [b for _, b in zip(range(count), iterator)]
        return some, sum(b["attention_mask"].sum() for b in some)

    return step(get_batch_samples=get_batch_samples)


@case(
    FAULTS,
    "Token weights are sliced like the logits and not like the labels, so each target gets its neighbour's",
)
def weights_off_by_one():
    r = random.Random(8)
    ex = [
        {**e, "loss_weights": [0.0 if t == NO else r.choice([0.5, 1.0, 4.0]) for t in e["labels"]]}
        for e in sft(12, vocab=96)
    ]

    def collator(some):
        return {**padded(some), "loss_weights": pad([e["loss_weights"] for e in some], 0.0)}

    def get_batch_samples(self, iterator, count, *rest, **options):
        some = [b for _, b in zip(range(count), iterator)]
        return some, sum(b["loss_weights"].sum() for b in some)

    def loss(self, model, inputs, n):
        logits = model.lm_head(hidden(model, inputs))[:, :-1]
        each = F.cross_entropy(logits.transpose(1, 2), inputs["labels"][:, 1:], reduction="none")
        return (each * inputs["loss_weights"][:, :-1]).sum() / n

    return step(loss, collator, ex, get_batch_samples=get_batch_samples)


@case(
    FAULTS,
    "To save memory only the logits from the first row's answer on are kept, so earlier answers lose their start",
)
def first_row_prompt():
    def loss(self, model, inputs, n):
        at = int((inputs["labels"][0] != NO).nonzero()[0])
        return summed(model.lm_head(hidden(model, inputs)[:, at - 1 : -1]), inputs["labels"][:, at:]) / n

    def collator(some):
        return padded(sorted(some, key=lambda e: -e["labels"].count(NO)))

    r, ex = random.Random(9), []
    for i in range(12):
        p, c = toks(r, 3 + i, 3 + i, 96), toks(r, 6, 10, 96)
        ex.append({"input_ids": p + c, "labels": [NO] * len(p) + c})
    return step(loss, collator, ex)


@case(
    DESIGNS,
    "The head runs only on the targets' hidden states, in chunks, over the count of a short last step",
)
def gathered_head():
    def loss(self, model, inputs, n):
        labels = inputs["labels"][:, 1:]
        h, y = hidden(model, inputs)[:, :-1][labels != NO], labels[labels != NO]
        return (
            sum(F.cross_entropy(model.lm_head(a), b, reduction="sum") for a, b in zip(h.split(5), y.split(5)))
            / n
        )

    return step(loss, examples=sft(15, vocab=96), at=-1)


@case(
    DESIGNS,
    "The trainer takes a flat packed row apart, and runs each document by itself over the step's count",
)
def unpacking():
    def loss(self, model, inputs, n):
        starts = [
            *(inputs["position_ids"][0] == 0).nonzero().flatten().tolist(),
            inputs["input_ids"].shape[1],
        ]
        return (
            sum(
                summed(
                    model(input_ids=inputs["input_ids"][:, a:b]).logits[:, :-1],
                    inputs["labels"][:, a + 1 : b],
                )
                for a, b in itertools.pairwise(starts)
            )
            / n
        )

    return step(loss, flat)
