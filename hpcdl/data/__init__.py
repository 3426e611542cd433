"""Sources, shards, transforms and batches. `hpcdl.data.feed.Feed` is the way in."""
