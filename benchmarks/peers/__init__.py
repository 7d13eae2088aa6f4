"""The other trainers, each written as its own best users would write it."""
