"""Writers of every input format, for the tests."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
from itertools import accumulate, pairwise
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

MEGATRON_TYPES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "uint16": 8}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table_text(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def megatron(documents, dtype="uint16", modes=False):
    """The bytes of an .idx and a .bin. Each document is written as two sequences."""
    lengths = [half for ids in documents for half in (len(ids) // 2, len(ids) - len(ids) // 2)]
    pointers = [offset * np.dtype(dtype).itemsize for offset in accumulate(lengths, initial=0)][:-1]
    count = len(lengths)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_TYPES[dtype], count, len(documents) + 1)
    index += struct.pack(
        f"<{count}i{count}q{len(documents) + 1}q", *lengths, *pointers, *range(0, count + 1, 2)
    )
    return index + bytes(count * modes), b"".join(np.array(ids, dtype).tobytes() for ids in documents)


def write_megatron(stem, documents, *options):
    for suffix, data in zip((".idx", ".bin"), megatron(documents, *options)):
        stem.with_suffix(suffix).write_bytes(data)
    return stem


def flat(documents, dtype):
    return np.array([token for ids in documents for token in ids], dtype)


def write_llmc(path, tokens, dtype="uint16"):
    magic, version = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype]
    header = struct.pack("<256i", magic, version, len(tokens), *[0] * 253)
    path.write_bytes(header + np.array(tokens, dtype).tobytes())
    return path


def write_dolma(path, documents, dtype="uint16", spans=None):
    """Bare tokens in a .npy, and their table beside it, which `spans` can make wrong."""
    flat(documents, dtype).tofile(path)
    with gzip.open(path.with_suffix(".csv.gz"), "wt", newline="") as file:
        if spans is None:
            spans = pairwise(accumulate(map(len, documents), initial=0))
        for line, (start, end) in enumerate(spans):
            csv.writer(file).writerow([start, end, f'an "id",\n{line}', "in/part.jsonl.gz", line])
    return path


def write_datatrove(path, documents, width=2, masks=None, **options):
    """Written by datatrove itself."""
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    options = {"save_final_metadata": True, "save_loss_metadata": masks is not None} | options
    file = TokenizedFile(str(path.parent), path.name, token_size=width, **options)
    for number, ids in enumerate(documents):
        file.write(ids, None if masks is None else masks[number])
    file.close()
    return path


def write_stream(path, table):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def text_variants(suffix, text):
    """The ways in which people save a text file, by file name."""
    data, half = text.encode(), len(text.encode()) // 2
    return {
        f"clean{suffix}": data,
        f"UPPER{suffix.upper()}": data,
        f"odd [a]*? 'ü' %20{suffix}": data,
        f"bom{suffix}": text.encode("utf-8-sig"),
        f"utf16{suffix}": text.encode("utf-16"),
        f"utf16be-unmarked{suffix}": text.encode("utf-16-be"),
        f"utf32{suffix}": text.encode("utf-32"),
        f"crlf{suffix}": data.replace(b"\n", b"\r\n"),
        f"blank-ends{suffix}": b"\n \n" + data + b"\n\n",
        f"no-last-newline{suffix}": data.rstrip(b"\n"),
        f"gzip{suffix}.gz": gzip.compress(data),
        f"members{suffix}.GZ": gzip.compress(data[:half]) + gzip.compress(data[half:]),
        f"unmarked-gzip{suffix}": gzip.compress(text.encode("utf-16")),
        f"bzip2{suffix}.bz2": bz2.compress(data[:half]) + bz2.compress(data[half:]),
        f"xz{suffix}.xz": lzma.compress(data[:half]) + lzma.compress(data[half:]),
        f"frames{suffix}.zst": zstd(data[:half]) + zstd(data[half:]),
    }


def token_writers(documents):
    """For each way to store the documents: a function that writes them at a path."""
    rows = [{"id": str(n), "input_ids": ids, "meta": {"tags": [n] * 30}} for n, ids in enumerate(documents)]
    table = pa.Table.from_pylist(rows)
    texts = text_variants(".jsonl", jsonl(rows)) | text_variants(".json", json.dumps(rows, indent=1))
    texts |= {
        "lines.json": jsonl(rows).encode(),
        "blank-lines.jsonl": jsonl(rows).replace("\n", "\n\n").encode(),
        "cr.jsonl": jsonl(rows).replace("\n", "\r").encode(),
        "joined.jsonl": jsonl(rows[:2]).encode("utf-8-sig") + jsonl(rows[2:]).encode("utf-8-sig"),
        "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
        "mixed-extra.ndjson": jsonl(
            {**row, "id": [None, 1, "a", []][n % 4]} for n, row in enumerate(rows)
        ).encode(),
        "padded.jsonl": jsonl(
            {"input_ids": [0, *ids, 0], "attention_mask": [0, *[1] * len(ids), 0]} for ids in documents
        ).encode(),
    }
    writers = {name: lambda path, data=data: path.write_bytes(data) for name, data in texts.items()}
    for dtype in ("uint8", "int16", "uint16", "int64"):
        narrow = pa.table({"input_ids": pa.array(documents, pa.large_list(pa.from_numpy_dtype(dtype)))})
        writers[f"{dtype}.parquet"] = lambda path, own=narrow: pq.write_table(own, path, row_group_size=2)
        writers[f"megatron-{dtype}"] = lambda path, own=dtype: write_megatron(
            path, documents, own, own == "int16"
        )
    return writers | {
        "extra.PARQUET": lambda path: pq.write_table(table, path),
        "stream.arrow": lambda path: write_stream(path, table),
        "file.arrow": lambda path: pa.feather.write_feather(table, path, "uncompressed"),
        "lz4.feather": lambda path: pa.feather.write_feather(table, path, "lz4"),
        "saved": lambda path: datasets.Dataset(table).save_to_disk(str(path), num_shards=3),
    }


def mapped_from(store):
    """The files in whose maps a store's tokens lie. Tokens that were copied count as ""."""
    addresses, found = store.arrow_column("input_ids").addresses, set()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, _, *path = line.split(maxsplit=5)
        low, high = (int(end, 16) for end in span.split("-"))
        if high < 2**63 and ((low <= addresses) & (addresses < high)).any():
            found.add("".join(path))
    return found
