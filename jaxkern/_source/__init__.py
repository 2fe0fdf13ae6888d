"""C++ text: tokens, declarations, the removal of host code and the stand-ins for its headers."""
