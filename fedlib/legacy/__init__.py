"""Code kept only for programs and notebooks written against 0.1.0.

Nothing else in `fedlib` imports it. Callers reach it by their old paths, through `fedlib.aliases`.
"""
