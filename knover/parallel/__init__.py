"""Dividing a finished model, and its gradients, between ranks."""
