"""The private names of TRL that batchspec uses."""
