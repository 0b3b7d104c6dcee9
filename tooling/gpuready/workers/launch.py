"""Start a worker in any interpreter: `python -c <this file> PACKAGE_FOLDER WORKER`.

It makes `gpuready` importable from that folder alone. Putting the folder's parent on the path
would also expose the tool's own NumPy and the like to the target.
"""

import importlib
import sys
import types

if __name__ == "__main__":
    package = types.ModuleType("gpuready")
    package.__path__ = [sys.argv[1]]
    sys.modules["gpuready"] = package
    sys.path[:] = [entry for entry in sys.path if entry]  # not the working folder
    worker = importlib.import_module("gpuready.workers." + sys.argv[2])
    importlib.import_module("gpuready.workers.protocol").serve(worker.handle)
