"""`hybridserve eval`: runs a suite under several engine configurations, and compares their scores."""
