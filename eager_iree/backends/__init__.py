"""The backend contract, and its implementations."""
