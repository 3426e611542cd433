"""What runs inside a rank, whose Python may be as old as 3.8 and have nothing installed.

So this package needs only the standard library. Its imports are relative, because
site/sitecustomize.py loads it under a name of its own, beside any hpcdl that the rank has.
"""
