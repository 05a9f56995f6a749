"""Makes `conftest` here a different module from the one above."""
