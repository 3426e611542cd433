"""Request + site -> record and script; check, stage, submit, resume, cancel."""
