"""Explains the upper bound of requires-python, which pip would report without its reason."""

import sys

from setuptools import setup

if sys.version_info[:2] > (3, 14):
    sys.exit(
        "error: mehpan-ray needs Python 3.14, because Ray 2.61 has no build for a later one. "
        "Install it into a Python 3.14 environment, or run `make install` in a clone, which creates one."
    )
setup()
