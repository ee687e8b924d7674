"""What batchspec uses of other libraries beyond their public names: one module for each library."""
