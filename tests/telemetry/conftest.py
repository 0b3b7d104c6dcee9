from engine.support import cpu, emulated, project, tiny  # noqa: F401
