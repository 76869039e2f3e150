"""Our checkpoint format, and an adapter for Knover's."""
