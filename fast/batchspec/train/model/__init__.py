"""What batchspec does to a model: attention by segment, and the check that documents stay apart."""
