"""The one owner of the position in the data. Trainers and loops of one's own all draw their batches from it."""
