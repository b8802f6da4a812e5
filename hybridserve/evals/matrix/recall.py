"""A former path, until its last importers have moved."""

import sys

from hybridserve.evals.suites import recall

sys.modules[__name__] = recall
