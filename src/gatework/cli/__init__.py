"""The command line: argument parsing and printing. Torch and pandas are imported only once a command runs."""
