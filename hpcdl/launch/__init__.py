"""Inside an allocation: hosts -> placement -> ranks; supervise, stop."""
