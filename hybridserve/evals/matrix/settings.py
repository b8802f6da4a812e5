"""A former path, until its last importers have moved."""

import sys

from hybridserve.evals import settings

sys.modules[__name__] = settings
