# PYTHON_ARGCOMPLETE_OK
"""python launch.py --workers 8"""

import sys

from distgpt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
