"""The folder of clients' models: writing it, checking it, and reading earlier formats of it."""
