"""A former path, until its last importers have moved."""

import sys

from hybridserve.models.checkpoint import converted_writer

sys.modules[__name__] = converted_writer
