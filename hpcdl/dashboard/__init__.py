"""The live page, its server, and the offline reports."""
