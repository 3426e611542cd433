"""Request + site -> script; stage, submit, status, cancel, diagnose."""
