"""Sources, shards, transforms, batches."""
