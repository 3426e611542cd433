"""Collectives behind one small interface: Horovod and torch.distributed."""
