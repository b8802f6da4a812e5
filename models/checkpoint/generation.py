"""A former path, until its last importers have moved."""

import sys

from hybridserve.models.checkpoint import files

sys.modules[__name__] = files
