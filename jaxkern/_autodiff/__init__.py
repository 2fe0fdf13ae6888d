"""Derives the derivatives of a launch from its kernel's instructions. `derive` is the way in.

    PTX --structure--> a tree --simplify--> activity --forward or reverse--> a tree --emit--> PTX

A derived kernel is a tree again, so the step in the middle repeats for higher derivatives.
"""
