"""`snn-rhythm report`: one page on what the rhythm does in a run."""
