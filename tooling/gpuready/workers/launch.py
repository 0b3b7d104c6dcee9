"""Start a worker in any interpreter: `python <this file> WORKER [MAILBOX]`.

It makes `gpuready` importable from its own folder alone. Putting the folder's parent on the path
would also expose the tool's own NumPy and the like to the target.
"""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    package = types.ModuleType("gpuready")
    package.__path__ = [os.path.dirname(here)]
    sys.modules["gpuready"] = package
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    mailbox = sys.argv[2] if len(sys.argv) > 2 else None
    importlib.import_module("gpuready.workers.protocol").serve(sys.argv[1], mailbox)
