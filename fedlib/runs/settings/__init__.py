"""The schema of each section of a profile."""
