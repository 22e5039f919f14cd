"""medspark finds events in large video collections from their audio alone.

The commands are functions here, listed in `__init__.pyi`. Each is imported on first use, so that
importing the package on an executor loads no dependency.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
