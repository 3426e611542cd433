description: This machine, with no scheduler
scheduler: local
poll_seconds: 0.2
