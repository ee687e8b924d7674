"""The way into a model: it reads a batch's layout, and gives that to each layer that mixes tokens."""
