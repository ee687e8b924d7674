"""Right implementations that are not ours."""

import numpy as np


class FirstFit:
    def pack(self, documents, max_length, strategy, truncation_mode):
        if strategy == "bfd":
            pieces = [
                ids[:max_length] if truncation_mode == "keep_start" else ids[-max_length:]
                for ids in documents
            ]
        elif strategy == "bfd_split":
            pieces = [
                ids[start : start + max_length]
                for ids in documents
                for start in range(0, len(ids), max_length)
            ]
        else:
            raise NotImplementedError
        rows = []
        for piece in sorted(filter(None, pieces), key=len, reverse=True):
            row = next((row for row in rows if len(row["input_ids"]) + len(piece) <= max_length), None)
            if row is None:
                rows.append(row := {"input_ids": [], "seq_lengths": []})
            row["input_ids"] += piece
            row["seq_lengths"].append(len(piece))
        return rows


class NumpySampler:
    def dd_steps(
        self,
        lengths,
        tokens_per_step,
        min_length,
        max_length,
        curriculum,
        cycles,
        seed,
        epoch,
        rank,
        world_size,
    ):
        random = np.random.default_rng([seed, epoch])
        sizes = [2**exponent for exponent in range(min_length.bit_length() - 1, max_length.bit_length())]
        ratios = {"uniform": 1, "grow_p2": 0.5, "grow_p100": 0.01, "shrink_p100": 100}
        if str(curriculum) not in ratios:
            raise NotImplementedError
        buckets = {size: [] for size in sizes}
        for document, length in enumerate(lengths):
            start = 0
            for size in reversed(sizes):
                while length - start >= size:
                    buckets[size].append((document, start, size))
                    start += size
        queues = [random.permutation(buckets[size]).tolist() for size in sizes]
        steps = np.array([len(queue) * size // tokens_per_step for queue, size in zip(queues, sizes)])
        for cycle in range(cycles):
            left = (cycle + 1) * steps // cycles - cycle * steps // cycles
            while left.any():
                odds = float(ratios[curriculum]) ** np.arange(len(sizes)) * (left > 0)
                bucket = random.choice(len(sizes), p=odds / odds.sum())
                left[bucket] -= 1
                yield [queues[bucket].pop() for _ in range(tokens_per_step // sizes[bucket])][
                    rank::world_size
                ]
