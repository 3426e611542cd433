"""Python runs this as it starts, because this folder is first on a rank's PYTHONPATH.

Any Python that the job calls may do so, so the syntax here suits every version.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if _entry != _folder]

if sys.hexversion >= 0x03080000:
    _package = type(sys)("_hpcdl")
    _package.__path__ = [os.path.dirname(os.path.dirname(_folder))]
    sys.modules["_hpcdl"] = _package
    __import__("_hpcdl.rank.start")
    sys.modules["_hpcdl.rank.start"].start()

# The sitecustomize that this one hides. If there is none, Python expects the ImportError.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
