"""Packing whole tables: the step that `pack_dataset` and the commands share."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from batchspec.fast.arrow import Column
from batchspec.fast.columns import gather_table, lengths_of
from batchspec.fast.packing import plan_rows
from batchspec.fast.plan import Plan, Rows
from batchspec.spec.options import PackingOptions, check_flag


@dataclass
class Packer:
    """Plans and gathers columns under one set of options."""

    options: PackingOptions
    write_seq_lengths: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        check_flag("write_seq_lengths", self.write_seq_lengths, "PACK-11")
        self.write_seq_lengths |= self.options.strategy != "wrapped"

    def plan(self, columns: Mapping[str, Column]) -> Plan:
        return plan_rows(lengths_of(columns), self.options)

    def gather(self, rows: Rows, columns: Mapping[str, Column]) -> pa.Table:
        return gather_table(rows, columns, write_seq_lengths=self.write_seq_lengths, threads=self.threads)
