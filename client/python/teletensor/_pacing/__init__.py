"""Removes the waits that libraries add to each token and each training step."""
