"""The methods of a trainer that batchspec replaces, one concern in each module."""
