"""`python -m tests.hardware`. Worker processes import `compare`, and never this file."""

from .compare import main

main()
