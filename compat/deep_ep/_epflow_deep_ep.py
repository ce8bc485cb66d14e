"""Makes `import deep_ep` find the file beside this one, ahead of any installed DeepEP.

epflow_deep_ep.pth imports this at every start of Python, so it loads nothing more.
"""

import os
import sys


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if name != "deep_ep":
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), "deep_ep.py"))


sys.meta_path.insert(0, _Finder)
