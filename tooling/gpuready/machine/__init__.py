"""Facts about the GPUs, the driver, the host and the target environment.

Nothing here changes anything, and nothing is cached: disks move between rented machines.
"""
