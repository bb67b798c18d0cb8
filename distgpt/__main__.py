# PYTHON_ARGCOMPLETE_OK
"""python -m distgpt"""

import sys

from distgpt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
