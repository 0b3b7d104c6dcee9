"""Scripts that run in another process and answer in JSON.

They are the only code that imports torch or loads the GPU driver, either of which can crash or
hang. The target interpreter need not have gpuready installed, so a worker imports nothing from it
but this package. `messages` has the types of each worker's request and answers.
"""
