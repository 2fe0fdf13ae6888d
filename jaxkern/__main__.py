"""`python -m jaxkern`."""

import sys

from jaxkern._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
