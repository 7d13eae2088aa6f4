"""Cached decoding and logit filters."""
