"""One trainer for every task, and the run folders that it writes."""
