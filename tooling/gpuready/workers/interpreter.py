"""Describe the interpreter that runs this text, without importing torch.

Any Python must get as far as printing its version, so the syntax stays plain.
"""

import json
import os
import sys
import sysconfig

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry]  # not the working folder
    print(json.dumps({"version": list(sys.version_info[:3])}))
    sys.stdout.flush()

    import contextlib
    import importlib.util
    import platform
    import site

    torch = importlib.util.find_spec("torch")
    paths = sysconfig.get_paths()
    libc = None
    if sys.platform == "linux":
        with contextlib.suppress(ValueError, OSError):
            libc = os.confstr("CS_GNU_LIBC_VERSION")
    facts = {
        "version": list(sys.version_info[:3]),
        "executable": sys.executable,
        "prefix": sys.prefix,
        "in_venv": sys.prefix != sys.base_prefix,
        "path": sys.path,
        "site": paths["platlib"],
        "user_site": site.getusersitepackages(),
        "stdlib": paths["stdlib"],
        "include": paths["include"],
        "system": platform.system(),
        "arch": platform.machine(),
        "libc": libc,
        "torch": os.path.dirname(torch.origin) if torch and torch.origin else None,
    }
    print(json.dumps(facts))
