"""Site profiles: one cluster's dialect and limits, as data."""
