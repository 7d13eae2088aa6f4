"""What happens around each training step. Each hook has one job."""
