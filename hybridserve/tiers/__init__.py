"""Host memory and storage behind the devices' prefix caches. See docs/tiers.md. It imports no jax."""
