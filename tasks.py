"""The Invoke surface. `invoke --list` shows it."""

from gpuready.tasks import collection

ns = collection()
