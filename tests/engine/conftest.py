from engine.support import command, cpu, emulated, project, tiny  # noqa: F401
