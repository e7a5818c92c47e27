"""`snn-rhythm reproduce`: the paper's table, with and without the rhythm."""
