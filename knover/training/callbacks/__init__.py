"""Everything that happens around the step, one concern in each module."""
