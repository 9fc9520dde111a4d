"""Exact, fast probabilities of text under language models.

The names in `__init__.pyi` are the public interface. Each is imported on first use, because torch takes seconds.
Every submodule but `nn` is private, and so is the constructor of a class that a function returns.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
