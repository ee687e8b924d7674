"""Adapters that present libraries to the conformance checks."""
