"""Types for editors (PEP 561). This file is here only so that setuptools finds the folder.

A real module of that name would hide Triton's own, in an environment that both servers use.
"""
