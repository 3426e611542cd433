"""The training loop, update rules, parallel strategies, snapshots and tests."""
