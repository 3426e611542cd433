"""The `hpcdl` command's first lines, before any other package is imported."""

import sys

from hpcdl.base.own_python import prefer_own_packages

# These may be ranks themselves, and a rank's packages are the user's to choose.
_COMPUTING = {"train", "test", "time", "features", "classify", "inspect", "convert", "doctor"}


def main() -> None:
    if _COMPUTING.isdisjoint(sys.argv[1:2]):
        prefer_own_packages()
    from hpcdl.cli import app

    app.main()


if __name__ == "__main__":
    main()
