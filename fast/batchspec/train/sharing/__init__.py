"""``use_sharing``, and what it does to a trainer. The mechanism is in ``train.model``."""
