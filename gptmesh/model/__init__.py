"""The transformer over named dimensions. It knows no device."""
