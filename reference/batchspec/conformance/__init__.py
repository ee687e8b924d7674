"""Checks of an implementation against the contract."""
