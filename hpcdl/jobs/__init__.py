"""The modules that stored job scripts and earlier programs name. See hpcdl/moved.py."""
