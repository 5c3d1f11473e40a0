"""The built-in methods. Each module holds one method's stages, gates and losses, and then its builders.

A builder maps a `Kit` and the method's settings to a `Recipe`, and `config/methods.py` registers it. The
order in which a builder creates layers determines their initial weights, and so the results of a seed.
"""
