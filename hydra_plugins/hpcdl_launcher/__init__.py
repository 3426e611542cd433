"""`hydra/launcher=hpcdl`. Hydra finds plugins only in this namespace."""
