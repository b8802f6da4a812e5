"""`hybridserve audit`: shows that an engine, as configured, gives the answers of a cold one."""
