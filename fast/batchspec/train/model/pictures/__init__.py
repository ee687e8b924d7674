"""Batches with pictures: checking that a model can pack them, and computing a repeated picture once."""
