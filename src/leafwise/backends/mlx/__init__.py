"""The backend for MLX."""
