"""`snn-rhythm bench`: the time and memory of one training step, beside other libraries."""
