"""The batches against the examples that they were made from."""
