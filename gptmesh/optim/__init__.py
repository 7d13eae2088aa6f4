"""Schedules, ways to combine gradients, clipping, AdamW, Adafactor and Muon."""
