"""Schedules, clipping and AdamW."""
