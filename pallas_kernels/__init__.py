"""The ops that touch the cache pools: one folder each, with four back ends behind one contract."""
