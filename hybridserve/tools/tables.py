"""A former path, until its last importers have moved."""

import sys

from hybridserve.tools import reporting

sys.modules[__name__] = reporting
