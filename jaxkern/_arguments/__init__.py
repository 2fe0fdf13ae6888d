"""The markers of arguments, and binding a call to a kernel's signature."""
