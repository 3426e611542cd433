"""The state and progress of runs, and why. It only reads."""
