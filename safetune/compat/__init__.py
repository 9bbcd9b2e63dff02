"""Every use of a library's private parts, and every switch on its version.

The tests in tests/compat check each by its behaviour, and so tell what an upgrade has changed.
"""
