"""Reading datasets as they are distributed, and batching them."""
