from gpuready.cli import main

main()
