"""A job's processes: finding one another, exchanging tensors, and noticing a death."""
