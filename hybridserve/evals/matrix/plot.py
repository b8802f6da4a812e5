"""A former path, until its last importers have moved."""

import sys

from hybridserve.evals import report

sys.modules[__name__] = report
