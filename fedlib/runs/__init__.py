"""Profiles, jobs, the cache, workers and executing notebooks. Nothing here knows a paper."""
