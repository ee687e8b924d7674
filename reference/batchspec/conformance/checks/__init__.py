"""The invariants, and the inputs on which each is tried."""
