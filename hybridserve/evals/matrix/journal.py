"""A former path, until its last importers have moved."""

import sys

from hybridserve.evals import journal

sys.modules[__name__] = journal
