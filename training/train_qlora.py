"""`invoke train`, preferring the interpreter that runs this if it has torch."""

from gpuready.cli import run_script

if __name__ == "__main__":
    run_script("train")
