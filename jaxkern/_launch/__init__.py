"""The launch primitive: its variants, its plan and its derivatives."""
