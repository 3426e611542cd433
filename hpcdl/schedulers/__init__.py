"""One module a scheduler: build commands, parse replies, read its allocation."""
