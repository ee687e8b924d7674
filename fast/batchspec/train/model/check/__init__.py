"""The model check, and the small batches that it runs."""
