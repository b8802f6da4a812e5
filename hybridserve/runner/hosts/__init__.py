"""One engine on many hosts: host 0 schedules, and the others repeat each of its calls on their devices."""

from hybridserve.runner.hosts.agreement import agree_on_devices, agree_on_model, agree_on_weights
from hybridserve.runner.hosts.joining import job_for
from hybridserve.runner.hosts.lockstep import executor_for

__all__ = ["agree_on_devices", "agree_on_model", "agree_on_weights", "executor_for", "job_for"]
