"""The workflow round the other commands: `init`, the chain of `all`, and running nox."""
