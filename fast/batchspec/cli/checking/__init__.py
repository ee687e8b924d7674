"""The commands about the contract, and about whether code and models keep it."""
