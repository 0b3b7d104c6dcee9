"""What every other part needs: errors, the console, files, processes and the operating system."""
