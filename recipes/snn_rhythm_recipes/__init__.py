"""The command line, the trainer and the paper's tasks."""
