"""One engine on many hosts: host 0 schedules, and the others repeat each of its calls on their devices."""
