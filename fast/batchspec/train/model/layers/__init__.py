"""The layers that mix tokens, each computed by a batch's layout: attention, and recurrence or convolution."""
